"""`token …`. These work on the database itself, so they are for the operator, on a server's machine."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option, Typer

from uapforge.cli import display, options
from uapforge.errors import parsed

if TYPE_CHECKING:
    from uapforge.db.database import Database

app = Typer()
_Project = Annotated[str, Option(help="The project; `create` makes it if it is new.")]
_Name = Annotated[str, Argument(help="The token's name.")]


@app.callback(invoke_without_command=True)
def token(context: Context, as_json: options.Json = False) -> None:
    """Print this home's admin token, or create, list and revoke projects' tokens."""
    if context.invoked_subcommand is None:
        from uapforge.service.home import own_token
        from uapforge.settings import Settings

        own = own_token(Settings())
        display.print_json({"token": own}) if as_json else print(own)


@app.command()
def create(
    name: _Name,
    project: _Project = "default",
    role: Annotated[str, Option(help="read, submit or admin.")] = "submit",
    as_json: options.Json = False,
) -> None:
    """Print a new token. Only its hash is kept."""
    from uapforge.db import projects
    from uapforge.schemas.bodies import TokenRequest

    parsed(TokenRequest, {"name": project}, "--project")
    request = parsed(TokenRequest, {"name": name, "role": role})
    with _database().writing() as connection:
        created = projects.create_token(connection, project, request.name, request.role)
    display.print_json(created) if as_json else print(created.token)


@app.command("list")
def list_tokens(project: _Project = "default", as_json: options.Json = False) -> None:
    """List a project's tokens."""
    from uapforge.db import projects

    with _database().reading() as connection:
        found = projects.list_tokens(connection, project)
    display.print_json(found) if as_json else display.print_table(
        [("NAME", "ROLE"), *((t.name, t.role) for t in found)]
    )


@app.command()
def revoke(name: _Name, project: _Project = "default", as_json: options.Json = False) -> None:
    """Refuse a token from now on."""
    from uapforge.db import projects

    with _database().writing() as connection:
        projects.revoke_token(connection, project, name)
    display.print_json({"revoked": name}) if as_json else print(f"Revoked {name}")


def _database() -> "Database":
    from uapforge.db.database import Database
    from uapforge.settings import Settings

    database = Database(Settings())
    database.open()
    return database
