"""Everything public is documented, and so shows in the generated reference."""

import inspect
import re

import hookrl
from hookrl._cli.main import build_parser
from hookrl.core.config.options import leaf_keys
from support import BUILT_IN
from support.surface import ALIASES, public_objects


def test_every_public_name_is_documented():
    objects = {path: thing for path, thing in public_objects() if path not in ALIASES}
    for path, thing in objects.items():
        owner, _, name = path.rpartition(".")
        is_member = inspect.isclass(objects.get(owner))
        if not is_member or inspect.isfunction(thing) or isinstance(thing, property):
            doc = inspect.getdoc(thing) if is_member else thing.__doc__
            assert doc and not doc.startswith(f"{name}("), path
        else:
            docs = " ".join(base.__doc__ or "" for base in objects[owner].__mro__)
            assert re.search(rf"`{name}`|\b{name}:", docs), path


def test_every_key_and_flag_is_documented():
    for name in BUILT_IN["hookrl.algorithms"]:
        keys = leaf_keys(hookrl.get_policy(name).algorithm.Config())
        assert not [key for key, _, option in keys if not option.doc]
    for command, parser in build_parser()[1].items():
        assert not [(command, action.dest) for action in parser._actions if not action.help]
