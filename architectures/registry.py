"""The families, by the `model_type` in config.json."""

from .bart import Bart
from .bert import Bert, Camembert, DistilBert, Roberta, XlmRoberta
from .family import Family

FAMILIES: dict[str, type[Family]] = {
    "bert": Bert,
    "roberta": Roberta,
    "xlm-roberta": XlmRoberta,
    "camembert": Camembert,
    "distilbert": DistilBert,
    "bart": Bart,
    "mass": Bart,
}
