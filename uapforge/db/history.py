"""Reading models' histories. A result belongs to the content that it was on, whatever name its job used."""

from collections import defaultdict

from sqlalchemy import Connection

from uapforge.db import assets, gates, measurements
from uapforge.errors import NotFoundError
from uapforge.pipelines.history import History, Version, history_of
from uapforge.schemas.bodies import Asset, Page
from uapforge.schemas.fields import is_hub_name

_MOST_VERSIONS = 200


def _is_named_by_hash(asset: Asset) -> bool:
    """As the client names a path that a command is given."""
    return asset.name.endswith(asset.sha256[:8])


class _Models:
    def __init__(self, connection: Connection, project: str) -> None:
        self.connection, self.project = connection, project
        self.versions, self.children = defaultdict[str, list[Asset]](list), defaultdict[str, list[Asset]](list)
        for asset in assets.all_versions(connection, project, "model"):
            self.versions[asset.name].append(asset)
            if parent := asset.summary.get("parent"):
                self.children[parent].append(asset)

    def copies(self, name: str) -> list[Asset]:
        """And copies of those, oldest first."""
        found, names = {asset.sha256: asset for asset in self.versions.get(name, ())}, [name]
        own = len(found)
        names += [
            other for other, each in self.versions.items() if _is_named_by_hash(each[-1]) and each[-1].sha256 in found
        ]
        for parent in names:
            for child in self.children.get(parent, ()):
                found.setdefault(child.sha256, child)
                names += [child.name] if child.name not in names else []
        return sorted(list(found.values())[own:], key=lambda asset: asset.created_at)

    def roots(self) -> list[str]:
        """Newest first, without the names that another's history covers: copies, and those that a hash has made."""
        named = {name: each for name, each in self.versions.items() if not _is_named_by_hash(each[-1])}
        known = {asset.sha256 for each in named.values() for asset in each}

        def is_covered(asset: Asset) -> bool:
            if asset.name not in named:
                return asset.sha256 in known
            parent, job = asset.summary.get("parent"), asset.summary.get("job", "")
            return bool(parent and asset.name.endswith(job[:8]) and (parent in self.versions or is_hub_name(parent)))

        current = sorted((each[-1] for each in self.versions.values()), key=lambda asset: asset.created_at)
        hub = sorted(measurements.hub_names(self.connection, self.project))
        return [asset.name for asset in reversed(current) if not is_covered(asset)] + hub

    def history(self, name: str) -> History:
        versions, copies = self.versions.get(name, [])[-_MOST_VERSIONS:], self.copies(name)[-_MOST_VERSIONS:]
        weights = {name, *(asset.sha256 for asset in (*versions, *copies))}
        measured = measurements.strongest(self.connection, self.project, weights)
        decided = gates.latest_decided(self.connection, self.project, weights)

        def version(asset: Asset) -> Version:
            found = {"gate": decided.get(asset.sha256), "measurements": measured.get(asset.sha256, {})}
            return Version.model_validate(dict(asset) | found | {"hardened_from": asset.summary.get("parent")})

        if not (versions or (is_hub_name(name) and name in measured)):
            raise NotFoundError(f"there is no model named {name!r}")
        on_hub = Version(name=name, gate=decided.get(name), measurements=measured.get(name, {}))
        return history_of(name, [*map(version, versions)] or [on_hub], [*map(version, copies)])


def get(connection: Connection, project: str, name: str) -> History:
    return _Models(connection, project).history(name)


def page(connection: Connection, project: str, offset: int, limit: int) -> Page[History]:
    names = (models := _Models(connection, project)).roots()
    items = [models.history(name) for name in names[offset : offset + limit]]
    return Page[History](items=items, next=str(offset + limit) if len(names) > offset + limit else None)
