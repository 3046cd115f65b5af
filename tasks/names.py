"""The tasks' names. `maskwell --help` reads them, so this imports neither NumPy nor pydantic."""

#: Those that learn from labelled examples.
TRAINED = (
    "classification",
    "multi-label",
    "regression",
    "multiple-choice",
    "ner",
    "qa",
    "generation",
)
NAMES = (*TRAINED, "features", "fill-mask")
