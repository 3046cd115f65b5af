"""The server's settings. Each field is also a MASKWELL_* variable."""

from pathlib import Path

from pydantic import Field, PositiveFloat, PositiveInt

from ..runtime.repository import DEFAULT_REPOSITORY
from ..runtime.settings import EnvironmentSettings

# Set by `maskwell serve`: a file in which the worker says why it could not start.
STARTUP_ERROR_VARIABLE = "MASKWELL_STARTUP_ERROR_FILE"


class ServerSettings(EnvironmentSettings):
    repository: Path = DEFAULT_REPOSITORY
    host: str = "127.0.0.1"
    port: int = Field(default=3000, ge=1, le=65535)
    max_body_bytes: PositiveInt = 4 * 1024 * 1024
    max_request_inputs: PositiveInt = 2048
    max_request_tokens: PositiveInt = 131_072
    timeout_s: PositiveFloat = 300

    def as_environment(self) -> dict[str, str]:
        """The variables from which a worker process reads the same settings."""
        return {f"MASKWELL_{name.upper()}": str(value) for name, value in self}
