"""The record of reading one dataset: what was chosen, and what became of every part of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from uapforge.datasets.choices import Choices
from uapforge.datasets.items import Entry, Skipped
from uapforge.errors import ChoiceError, InputError


@dataclass
class Account:
    choices: Choices = field(default_factory=Choices)
    understood: dict[str, str] = field(default_factory=dict)
    """The value of each of `Choices`' options, whether the user gave it or it was evident."""
    skipped: list[Skipped] = field(default_factory=list)
    """What the user may have meant to be used."""
    unused: list[Skipped] = field(default_factory=list)
    """What evidently was not: a README, another column, a split that was not chosen."""
    settled: set[Entry] = field(default_factory=set)
    """The files that are used, or are in one of those lists."""
    _heeded: set[str] = field(default_factory=set)

    def given(self, option: str, spellings: Mapping[str, Sequence[str]]) -> str | None:
        """The value that the user chose, among values with their other spellings."""
        said = self.choices.made().get(option, "").casefold()
        exact = [value for value in spellings if value.casefold() == said]
        found = exact or [value for value, others in spellings.items() if said in map(str.casefold, others)]
        if not said or len(found) != 1:
            return None
        self._heeded.add(option)
        return found[0]

    def choose(self, option: str, spellings: Mapping[str, Sequence[str]], evident: str | None, doubt: str) -> str:
        """What the user chose, or else what is evident, or else a refusal that lists the values."""
        chosen, said = self.given(option, spellings), self.choices.made().get(option)
        if not chosen and said and option not in self._heeded:
            raise ChoiceError(f"{said!r} is not one of this dataset's choices", option, list(spellings))
        if not (chosen := chosen or evident):
            raise ChoiceError(doubt, option, list(spellings))
        self.understood[option] = chosen
        return chosen

    def skip(self, entries: Iterable[Entry], reason: str) -> None:
        for entry in entries:
            self.skipped.append(Skipped(entry.name, reason))
            self.settled.add(entry)

    def check_heeded(self) -> None:
        """A choice that changed nothing was a mistake about the dataset."""
        for option, value in self.choices.made().items():
            if option not in self._heeded and value.casefold() not in ("all", "none"):
                raise InputError(f"this dataset offers no choice of {option}, so {value!r} cannot be found", option)
