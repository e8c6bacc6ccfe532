"""Where the presets are. Each is a file that Hydra reads for `+preset=NAME`."""

from pathlib import Path


def preset_file(name: str) -> Path:
    """The file of the preset `name`, which may not exist."""
    return Path(__file__).parent / "conf" / "preset" / f"{name}.yaml"
