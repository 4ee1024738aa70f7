"""Read a file from `torch.save`: its pickle now, and ranges of its storages when they are asked for."""

import dataclasses
import re
from typing import Any

import torch

from zckpt.convert.files import archives
from zckpt.convert.files.archives import Archive
from zckpt.convert.files.inputs import InputFile, interpreting
from zckpt.convert.files.members import Origin
from zckpt.convert.files.windows import Window
from zckpt.convert.formats.torch_file import deepspeed, old_format, pickles, refusals
from zckpt.convert.formats.torch_file.stand_ins import StandIns
from zckpt.convert.formats.torch_file.zip_format import Records
from zckpt.convert.request import ReadOptions
from zckpt.convert.state import envelope
from zckpt.convert.state.contents import Contents, Stored, log, some

_KIND = "a file from torch.save"
_OWN_RECORDS = re.compile(r"data\.pkl|data/.*|byteorder|version|\..*|zckpt\.json|")


def load(window: Window, label: str, options: ReadOptions, stand_ins: StandIns | None = None) -> Any:
    """What `torch.load` would give for the file in a window, but with a `Stored` for each ordinary tensor.

    `label` names the file in errors. `stand_ins` is asked first for each global, whether the pickle is trusted or not.
    """
    with interpreting(label, _KIND):
        loaded, _ = _load(window, label, options, stand_ins)
        return loaded


def _load(window: Window, label: str, options: ReadOptions, stand_ins: StandIns | None) -> tuple[Any, Records | None]:
    """The state, and the records of a file that is a zip."""
    origin = Origin(label, _KIND, tests_all=options.converting)
    if window.part(0, len(archives.MAGIC)).readall() != archives.MAGIC:
        return old_format.load(window, origin, trusted=options.trust_pickle, stand_ins=stand_ins), None
    records = Records(Archive(window), origin, options.spool_near)
    return records.load(trusted=options.trust_pickle, stand_ins=stand_ins), records


def read(file: InputFile, options: ReadOptions) -> Contents:
    """The state that was saved. A module gives its `state_dict()`, and any other value gets a name.

    An entry that needs more trust than the options give is `Refused`.
    """
    stand_ins = None
    if not options.trust_pickle:
        stand_ins = refusals.for_all_that_needs_trust()
    with interpreting(file.path, _KIND):
        loaded, records = _load(file.whole(), file.path, options, stand_ins)
        if not options.trust_pickle:
            loaded = refusals.with_refusals(loaded, file.path)
        contents = _contents_of(loaded, file.path)
        if records is not None:
            contents = _with_other_records(contents, records, file.path, options)
        return dataclasses.replace(contents, state=deepspeed.without_placeholders(contents.state, file.path))


def _contents_of(loaded: Any, path: str) -> Contents:
    if isinstance(loaded, torch.nn.Module):
        log.warning("%s holds a whole module, of which only the state_dict() is read.", path)
        loaded = loaded.state_dict()
    if not isinstance(loaded, dict):
        kind = "Tensor" if isinstance(loaded, Stored) else type(loaded).__name__
        log.warning("%s holds a %s, which gets the name 'value'.", path, kind)
        loaded = {"value": loaded}
    return pickles.contents_of(loaded)


def _with_other_records(contents: Contents, records: Records, path: str, options: ReadOptions) -> Contents:
    others = [name for name in records.entries if not _OWN_RECORDS.fullmatch(name)]
    if others and options.converting:
        log.warning("%s has members that torch.load ignores, which are not converted: %s.", path, some(others))
    if envelope.FILE in records.entries:
        return envelope.apply(records.read(envelope.FILE), contents, {}, path)
    return contents
