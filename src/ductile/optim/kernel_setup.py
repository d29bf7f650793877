"""Testing, at start-up, the GPU kernels that an optimizer will run."""

from collections.abc import Mapping

from ductile.kernels.trials import matmul, state, updates
from ductile.kernels.trials.proof import prove
from ductile.parallel.model import ShardedModel
from ductile.state.options import OptimizerOptions, Role


def set_up_step_kernels(model: ShardedModel, options: OptimizerOptions, roles: Mapping[str, Role]) -> None:
    """Collective. Run the trials of the kernels that these options and roles need."""
    trials, adamw, muon = state.norm_trials(clamps=options.clip.value is not None), options.adamw, options.muon
    for placement in (placement for placement in model.state.floating if placement.trainable):
        role = roles[placement.name]
        dtypes = placement.dtype, next(iter(options.state_dtypes(placement, role).values()))
        if muon and role.kind == "muon":
            trials += updates.muon_trials(*dtypes, muon.dtype, muon.nesterov, muon.cautious)
        else:
            trials += updates.adamw_trials(*dtypes, adamw.amsgrad, adamw.cautious)
    prove(trials, model.group)
    if muon:  # Only the matmul kernels round differently from their torch versions, so only they are recorded.
        model.kernels = {**model.kernels, **prove(matmul.trials(muon.dtype), model.group)}
