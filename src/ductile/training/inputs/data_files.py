"""Finding the files that a recipe's data sources name, without those of the run and the model."""

from ductile.data.cache import default_folder
from ductile.data.corpus import is_dataset
from ductile.data.readers.arrow import files_of_dataset
from ductile.data.readers.selection import Selection, refuse_foreign_files, select_files
from ductile.recipe.data_keys import sources_of
from ductile.recipe.keys import Recipe
from ductile.run.folder import RECIPE
from ductile.run.journal import EVENTS
from ductile.run.metrics import METRICS


def select_data(recipe: Recipe) -> Selection:
    """Return the files of each training and evaluation source. Raises if a path matches none."""
    data, output = recipe.data, recipe.output.rstrip("/")
    train, evaluation = (
        [source.path for source in sources_of(written or ()) if not is_dataset(source.plain())]
        for written in (data.train, data.eval)
    )
    others = [
        output,
        *(f"{output}/{name}" for name in (METRICS, EVENTS, "checkpoints")),  # in case it is the data's own folder
        data.cache or default_folder(),
        data.chat_template,
        recipe.model,
        recipe.lora.adapter if recipe.lora else None,
        recipe.checkpoint.resume_from,
        recipe.logging.tensorboard,
    ]
    sources = *sources_of(data.train), *sources_of(data.eval or ())
    tokens = {source.path for source in sources if source.plain().names_tokens}
    selection = select_files(train, evaluation, filter(None, others), RECIPE, tokens)
    for source in sources_of(data.train):
        if source.format == "datasets":
            refuse_foreign_files(source.path, files_of_dataset(source.plain()), selection, filter(None, others))
    return selection
