"""Rewrites the golden files. `make goldens` runs this."""

# The tests' settings must be made before JAX is imported.
import tests.conftest  # noqa: F401

# isort: split
from tests.golden import stored, text
from tests.golden.programs import PROGRAMS


def main():
    for path in stored.FOLDER.glob("*.txt"):
        if path.stem not in PROGRAMS:
            path.unlink()
    for name, program in PROGRAMS.items():
        parts = text.sections(program())
        if stored.path(name).exists():
            parts["values"] = stored.settled(parts["values"], stored.read(name)["values"])
        stored.path(name).write_text(text.join(parts))
    stored.VERSIONS.write_text(stored.installed_versions())


if __name__ == "__main__":
    main()
