"""From the text that names a dictionary to its options and its folders, here or on the hub."""

import re
from pathlib import Path
from typing import Any

from circuitjax.errors import InputError
from circuitjax.models.dictionaries import formats, transcoder_files
from circuitjax.models.dictionaries.transcoder_files import CONFIG

_OPTION = re.compile(r",\s*(site|centre|center|scale|normalize)=([^,]*)$")
_PICKLES = ".pt", ".pth", ".pkl", ".bin"
_TRUTHS = {"true": True, "false": False}


def with_options(text: str) -> tuple[str, dict[str, Any]]:
    """
    >>> with_options("saes/a,b,site=m3,centre=true")
    ('saes/a,b', {'centre': True, 'site': 'm3'})
    """
    options: dict[str, Any] = {}
    while found := _OPTION.search(text):
        text, name, value = text[: found.start()], found[1], found[2].strip()
        try:
            if name == "scale":
                options[name] = float(value)
            elif name in ("site", "normalize"):
                options[name] = value
            else:
                options["centre"] = _TRUTHS[value.lower()]
        except (KeyError, ValueError) as error:
            wanted = "a number" if name == "scale" else "true or false"
            raise InputError(f"A dictionary's {name} is {value!r}; use {wanted}.") from error
    return text, options


def folders(name: str) -> list[tuple[str, Path]]:
    """Each dictionary's source, as it can be found again, and its folder on this machine."""
    if not name:
        raise InputError("A dictionary's path is empty.")
    path = Path(name).expanduser().absolute()
    if "," in name and not path.exists():
        raise InputError(
            f"There is no dictionary {name}. Give each one by itself. Only ,site= ,centre= "
            ",scale= and ,normalize= may follow a path."
        )
    own_files = [CONFIG, *formats.FILES, *filter(None, formats.FILES.values())]
    if path.exists():
        folder = path.parent if path.name in own_files else path
        inner = [folder] if _holds_dictionary(folder) else sorted(folder.glob("*/"))
        found = [(str(each), each) for each in inner if _holds_dictionary(each)]
    elif re.match(r"\w[\w.-]*/\w", name) and not Path(name.partition("/")[0]).exists():
        place = "/".join(step for step in name.split("/") if step and step not in own_files)
        folder = transcoder_files.fetch(place, *own_files)
        found = [(place, folder)] if _holds_dictionary(folder) else []
    elif path.suffix in _PICKLES:
        found = []
    else:
        raise InputError(
            f"There is no dictionary {name}. Give a folder, or a folder on the hub such as "
            "jbloom/GPT2-Small-SAEs-Reformatted/blocks.8.hook_resid_pre."
        )
    if not found and path.suffix in _PICKLES and not path.is_dir():
        raise InputError(
            f"{name} is a pickle, which can run code and is never read. Save the dictionary with "
            "SAELens's save_model, and give that folder."
        )
    if not found:
        raise InputError(
            f"{name} holds no dictionary. Give the folder that has one of these files: "
            f"{', '.join(formats.FILES)}, or for transcoders {CONFIG}. Other formats, such as "
            "sparsify's sae.safetensors, are not supported."
        )
    return found


def _holds_dictionary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (*formats.FILES, CONFIG))
