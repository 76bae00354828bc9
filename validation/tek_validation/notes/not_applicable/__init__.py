"""The bullets of other people's notes that have no meaning for tek. Each file here is named after some notes' id."""

import tomllib
from collections.abc import Mapping
from pathlib import Path

from tek_validation.inventory import Inventory, is_drop_in

FORMAT_VERSION = 1


def tables() -> dict[str, Mapping[str, str]]:
    """For each set of notes, the reasons by the bullets' keys."""
    found = {}
    for file in sorted(Path(__file__).parent.glob("*.toml")):
        table = tomllib.loads(file.read_text(encoding="utf-8"))
        if table["format_version"] != FORMAT_VERSION:
            raise ValueError(f"{file} is of format {table['format_version']}, and this tek reads {FORMAT_VERSION}")
        found[file.stem] = table["bullets"]
    return found


def _is_of_tek(subject: Inventory) -> bool:
    """Somebody else's image is held to every bullet, even with tek in it, and so is NVIDIA's own library."""
    name = "transformer-engine"
    if not all(is_drop_in(name, found.version) for found in subject.components.get(name, ())):
        return False
    return bool(subject.release or not subject.digest)


def of(notes: str, subject: Inventory | None) -> Mapping[str, str]:
    return tables().get(notes, {}) if subject and _is_of_tek(subject) else {}
