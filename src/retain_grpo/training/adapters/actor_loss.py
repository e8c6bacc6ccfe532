"""The actor's loss, where verl's own would treat a replay wrongly. Real rows keep exactly verl's gradient."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from omegaconf import DictConfig
from tensordict import TensorDict
from verl.trainer.ppo.core_algos import agg_loss, get_policy_loss_fn, kl_penalty
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.utils.losses import ppo_loss
from verl.workers.utils.padding import no_padding_2_padding

from retain_grpo.core.settings import MemorySettings
from retain_grpo.util.log import logger

if TYPE_CHECKING:
    from verl.single_controller.ray import RayWorkerGroup
    from verl.workers.config import ActorConfig

# A replay's reference is the current policy, where the other KL losses have no gradient. These have one of full size
# however closely the two agree. Over sampled tokens it averages out, and over a replay's it does not.
_KL_TYPES_THAT_PUSH = ("kl", "k1", "abs")


def fit_loss_to_replays(config: DictConfig, settings: MemorySettings, workers: "RayWorkerGroup") -> None:
    """Give the actor's `workers` a `ReplayLoss` if this run needs one. Any other run keeps the loss that it has."""
    actor = config.actor_rollout_ref.actor
    drops_kl = settings.keeps_responses and actor.use_kl_loss and actor.kl_loss_type in _KL_TYPES_THAT_PUSH
    weighs_tokens = settings.anchor_strength > 0 and actor.policy_loss.loss_mode == "geo_mean"
    if drops_kl or weighs_tokens:
        logger.info("The actor's loss is verl's ppo_loss, corrected on replayed rows.")
        workers.set_loss_fn(ReplayLoss(omega_conf_to_dataclass(actor), drops_kl, weighs_tokens))


@dataclass(frozen=True)
class ReplayLoss:
    """verl's `ppo_loss`, with corrections to its gradient on replayed rows. It runs on the actor's workers."""

    config: "ActorConfig"
    drops_kl: bool
    weighs_tokens: bool

    def __call__(
        self, model_output: dict[str, Any], data: TensorDict, dp_group: Any = None
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        """The loss of one micro-batch, and verl's own metrics of it."""
        loss, metrics = ppo_loss(self.config, model_output, data, dp_group)
        # From here on, tensors are (rows, longest response).
        log_probs = no_padding_2_padding(model_output["log_probs"], data)
        fields = data.select("response_mask", "loss_mask", "old_log_probs", "advantages").to_padded_tensor()
        # A replay is the one kind of row that has tokens to train on and adds nothing to the loss's denominator.
        replayed = fields["response_mask"].bool() & (fields["loss_mask"].sum(dim=-1, keepdim=True) == 0)
        if self.drops_kl:
            loss = loss - self._kl_term(log_probs, fields["old_log_probs"], replayed)
        if self.weighs_tokens:
            loss = loss + self._token_weighting(log_probs, fields, replayed)
        return loss, metrics

    def _kl_term(self, log_probs: torch.Tensor, reference: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """What the tokens in `mask` add to `ppo_loss` through its KL loss."""
        config = self.config
        divergence = kl_penalty(log_probs, reference, config.kl_loss_type)
        return config.kl_loss_coef * agg_loss(divergence, mask, config.loss_agg_mode, **config.global_batch_info)

    def _token_weighting(self, log_probs: torch.Tensor, fields: TensorDict, mask: torch.Tensor) -> torch.Tensor:
        """A term of value 0, whose gradient gives each token in `mask` its own advantage under `geo_mean`.

        That loss gives every token its row's mean advantage, which would spread an anchor's slip over the whole row.
        """
        advantages = fields["advantages"] * mask
        row_mean = advantages.sum(dim=-1, keepdim=True) / mask.sum(dim=-1, keepdim=True).clamp(min=1)
        weights = torch.where(row_mean != 0, advantages / row_mean, 0.0)
        # Equal to `log_probs`, with each token's gradient multiplied by its weight.
        weighted = log_probs.detach() + weights * (log_probs - log_probs.detach())

        def geo_mean(values: torch.Tensor) -> torch.Tensor:
            loss = get_policy_loss_fn("geo_mean")
            return loss(fields["old_log_probs"], values, advantages, mask, config=self.config)[0]

        return geo_mean(weighted) - geo_mean(log_probs)
