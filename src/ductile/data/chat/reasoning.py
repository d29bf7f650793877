"""The tags that a chat template puts around an answer's reasoning."""

import re
from dataclasses import dataclass

_XML_TAG = re.compile(r"</?([\w:]*(?:think|thought|reasoning)\w*)>")


@dataclass(frozen=True)
class Tags:
    opening: str
    closing: str
    inside: str = "\n"  # between either tag and the reasoning
    after: str = "\n\n"  # between the closing tag and the rest of the answer

    def opened_by(self, header: str) -> bool:
        return header.rstrip().endswith(self.opening)

    def closed_by(self, header: str) -> bool:
        return header.rstrip().endswith(self.closing)

    def split(self, content: str, reasoning: str) -> tuple[str, str]:
        """Split an answer into its tagged reasoning, which may be empty, and its visible text."""
        before, closing, rest = content.rpartition(self.closing)
        visible = rest.lstrip() if closing else content
        inline = content[: len(content) - len(visible)] if before.replace(self.opening, "").strip() else ""
        block = f"{self.opening}{self.inside}{reasoning.strip()}{self.inside}{self.closing}{self.after}"
        return (block if reasoning.strip() else "") + inline, visible

    def after_opening(self, header: str, text: str) -> str:
        """Return `text` without its opening tag, to follow a header that has already opened the reasoning."""
        if not text.lstrip().startswith(self.opening):
            return text
        return text.lstrip().removeprefix(self.opening).removeprefix(header[len(header.rstrip()) :])

    def split_empty(self, text: str) -> tuple[str, str]:
        """Split off a leading empty reasoning block. Returns the block from its closing tag on, and the rest."""
        found = re.match(rf"\s*(?:{re.escape(self.opening)}\s*)?({re.escape(self.closing)}\s*)", text)
        return (found[1], text[found.end() :]) if found else ("", text)

    def without_empty(self, text: str) -> str:
        return re.sub(rf"{re.escape(self.opening)}\s*{re.escape(self.closing)}\s*", "", text)


_OTHERS = (
    Tags("<|channel>thought", "<channel|>", after=""),
    Tags("[THINK]", "[/THINK]", "", ""),
    Tags("<|START_THINKING|>", "<|END_THINKING|>", "", ""),
)


def tags_of(template: str) -> Tags | None:
    """Return the reasoning tags that a template's source mentions, if any."""
    if names := _XML_TAG.findall(template):
        name = max(dict.fromkeys(names), key=names.count)
        return Tags(f"<{name}>", f"</{name}>")
    return next((tags for tags in _OTHERS if tags.closing in template), None)
