"""What a user says about a dataset that can be read in more than one way."""

import re
from pathlib import Path

from uapforge.errors import parsed
from uapforge.schemas.fields import Strict, Text


class Choices(Strict):
    """Each is needed only where a refusal asks for it, and the refusal lists its values."""

    split: Text | None = None
    """Which split to read, such as `test`; `all` merges them."""
    images_from: Text | None = None
    """The array, column or set of files that holds or names the images."""
    labels_from: Text | None = None
    """The array, column or level of folders that holds the labels; `none` for no labels."""

    def made(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True)

    def after(self, path: str) -> str:
        """`path` with these choices, as a job spec gives them: `data.npz#split=test`."""
        return path + "".join(f"#{option}={value}" for option, value in self.made().items())


def path_and_choices(reference: str) -> tuple[str, Choices]:
    """Undoes `Choices.after`."""
    path, *parts = [reference] if Path(reference).exists() else re.split(r"#(\w+)=", reference)
    return path, parsed(Choices, dict(zip(parts[::2], parts[1::2], strict=True)), reference)
