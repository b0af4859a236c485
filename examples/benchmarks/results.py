"""One training run as one JSON file."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

FORMAT = 1
ARMS = ("ours", "theirs")


@dataclass
class Result:
    comparison: str
    arm: str
    seed: int
    command: list[str]
    settings: dict
    versions: dict[str, str]
    hardware: str
    seconds: float
    frames: list[int]
    returns: list[float]
    greedy_return: float | None
    stopped: str | None
    """The example's message, if a loss was not finite."""

    def write(self, path: Path) -> None:
        """All or nothing, so that a killed benchmark leaves no half of a file."""
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        text = json.dumps({"format": FORMAT} | asdict(self), separators=(",", ":"))
        partial.write_text(text + "\n")
        partial.replace(path)

    @staticmethod
    def read(path: Path) -> "Result":
        try:
            fields = json.loads(path.read_bytes())
            version = fields.pop("format", None) if isinstance(fields, dict) else None
            if version != FORMAT:
                raise ValueError(f"its format is {version!r}, and this script reads {FORMAT}")
            result = Result(**fields)
            if len(result.frames) != len(result.returns) or not (result.returns or result.stopped):
                raise ValueError("it needs as many returns as frames, and at least one")
            if result.arm not in ARMS:
                raise ValueError(f"its arm is {result.arm!r}, and must be one of {ARMS}")
            if not all(type(x) in (int, float) for x in result.frames + result.returns):
                raise ValueError("its frames and returns must be numbers")
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{path} is not a result: {error}. Delete it to run it again."
            ) from None
        return result
