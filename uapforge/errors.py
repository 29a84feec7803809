"""The failures that users are meant to read. Each says what was wrong and what to do."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError


class UapforgeError(Exception):
    """A failure with a message for the user; `kind` is its name in a job's `error`."""

    kind = "could_not_run"
    exit_code = 4


class InputError(UapforgeError, ValueError):
    """A spec, model, dataset or δ that cannot be used as given."""

    kind = "bad_input"
    exit_code = 2

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ChoiceError(InputError):
    """A dataset can be read in more than one way, and the user must say which."""

    def __init__(self, doubt: str, option: str, choices: list[str]) -> None:
        flag = "--" + option.replace("_", "-")
        super().__init__(f"{doubt}. Set {option} ({flag}) to one of: {sample_of(map(repr, choices), 20)}", option)
        self.doubt, self.option, self.choices = doubt, option, choices


class FieldsError(InputError):
    """Several fields at once. `problems` are as `field_errors` gives them."""

    def __init__(self, problems: list[dict[str, Any]], source: str = "") -> None:
        super().__init__(f"{source}: " * bool(source) + describe_fields(problems))
        self.problems, self.source = problems, source

    def __reduce__(self) -> tuple[Any, ...]:
        return FieldsError, (self.problems, self.source)


class NotFoundError(InputError):
    """No such job or name in the caller's project."""


class ConflictError(InputError):
    """The request is sound, but not in the state that things are in."""


class LimitError(InputError):
    """Input past a stated limit."""


class QueueFullError(UapforgeError):
    """The project has as many queued jobs as it may."""


class OutageError(UapforgeError):
    """The database, the file store or a model hub is unavailable, and the same call may work later."""


class LostFileError(UapforgeError):
    """An upload is no longer whole in the file store."""


class BusyError(UapforgeError):
    """A request has had no turn within its queue's bounds."""


class DiskError(UapforgeError):
    """This machine could not keep a job's files. Another attempt may."""


class SetupError(UapforgeError):
    """Preflight found that any number from this set-up would mislead."""

    kind = "invalid_setup"
    exit_code = 3


def error_of_kind(kind: str, message: str) -> UapforgeError:
    """Rebuild an error that crossed a process boundary as its kind and message."""
    classes: dict[str, type[UapforgeError]] = {InputError.kind: InputError, SetupError.kind: SetupError}
    return classes.get(kind, UapforgeError)(message)


def field_errors(errors: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Pydantic's errors as `loc`, `msg` and `type`, without echoing input that JSON may not hold."""
    found = []
    for error in errors:
        location, message = (
            [part if isinstance(part, int) else printable(part, 100) for part in error["loc"]],
            printable(error["msg"]).removeprefix("Value error, "),
        )
        cause = error.get("ctx", {}).get("error")
        if isinstance(cause, InputError) and cause.field:
            location += cause.field.split(".")
        if error["type"] == "extra_forbidden":
            message = "unknown field; remove it or correct its spelling"
        found.append({"loc": location, "msg": message, "type": error["type"]})
    return found


def printable(message: str, most: int = 2000) -> str:
    """A library's message, fit for a terminal and for Postgres, which refuses NUL and lone surrogates."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in message[:most])


def describe_fields(errors: Iterable[Mapping[str, Any]]) -> str:
    """One `field: message` line for each of `field_errors`."""
    paths = ((".".join(str(part) for part in e["loc"] if part not in ("body", "query")), e["msg"]) for e in errors)
    return "\n".join(f"{path}: {message}" if path else message for path, message in paths)


def parsed[Model: BaseModel](kind: type[Model], values: object, source: str = "", at: str = "") -> Model:
    """`values` validated as `kind`, or an error that names each bad field: of `source`, under the path `at`."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        above = at.split(".") if at else []
        problems = [each | {"loc": above + each["loc"]} for each in field_errors(error.errors())]
        raise FieldsError(problems, source) from None


def sample_of(names: Iterable[object], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
