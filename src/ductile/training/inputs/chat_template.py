"""Reading the chat template that a recipe names."""

from dataclasses import replace

from ductile.data.readers.locate import DataFile
from ductile.data.readers.text import read_blocks
from ductile.errors import InputError
from ductile.models.description import Description
from ductile.recipe.keys import Recipe

MAX_TEMPLATE_BYTES = 1 << 20


def with_chat_template(description: Description, recipe: Recipe) -> Description:
    """Replace the model's chat template with `data.chat_template`, so that checkpoints and exports include it."""
    if not recipe.data.chat_template:
        return description
    file = DataFile(recipe.data.chat_template)
    if file.size() > MAX_TEMPLATE_BYTES:
        raise InputError(f"the chat template {file.name} is over the limit of {MAX_TEMPLATE_BYTES >> 20} MiB")
    with file.open() as stream:
        template = "".join(read_blocks(file.name, stream, None))
    kept = {name: data for name, data in description.files.items() if "chat_template" not in name}
    return replace(description, files=kept | {"chat_template.jinja": template.encode()})
