"""Shows a docstring's example straight after its opening words, before the list of arguments."""

import griffe


class ExamplesFirst(griffe.Extension):
    def on_object(self, *, obj, **_):
        if obj.docstring and "Examples:" in obj.docstring.value:
            opening, *rest = obj.docstring.parsed
            rest.sort(key=lambda section: section.kind is not griffe.DocstringSectionKind.examples)
            obj.docstring.parsed = [opening, *rest]
