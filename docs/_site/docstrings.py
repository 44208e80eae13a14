"""A Griffe extension for docstring entries that name several arguments, as in `cert, key: ...`."""

import re

import griffe

NAMES = re.compile(r"^ +\w+(, \w+)+(?=: )", re.MULTILINE)


class SharedEntries(griffe.Extension):
    def on_instance(self, *, obj, **_):
        # Griffe reads what follows the first space as a type, so join the names without one.
        if obj.docstring:
            obj.docstring.value = NAMES.sub(
                lambda names: names[0].replace(", ", ",\N{NO-BREAK SPACE}"), obj.docstring.value
            )
