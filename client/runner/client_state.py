"""The state that clients carry from one round to the next."""

import numpy as np

from fedgap.client.algorithms import ClientContext
from fedgap.client.runner.client_batch import ALL_REPLICAS, ClientBatch, ReplicaSelector
from fedgap.protocol import keys
from fedgap.protocol.arrays import Array, Floats, Mask


class ClientState:
    """The mutable state of a `ClientBatch`. Every array has one row per replica.

    Args:
        batch: The replicas, which start in their state before round 1.
        global_model: [federation, coordinate] The global model, if not the initial one.

    Attributes:
        global_parameters: The client's decoded copy of the global model.
        personal_parameters: The parameters that are never sent.
        variates: The client's control variates, as the server decoded them.
        memory: The algorithm's state, or None until it returns one.
        transform_states: The state of each of the batch's transforms.
        participation_counts: The number of rounds in which the client has trained.
        step_counts: As in `ClientContext`.
        uplink_parameters: The model that the server can reconstruct from the client's last uplink.
            None without an uplink or row scores.
        distortion_sums: The summed distortion of `distortion_counts` uplink messages.
    """

    def __init__(self, batch: ClientBatch, global_model: Floats | None = None) -> None:
        context, layout, federations = batch.block_context, batch.layout, batch.federation_indices
        if global_model is None:
            global_model = context.initial_parameters
        self.global_parameters: Floats = global_model[federations]
        self.personal_parameters = context.initial_personal_parameters[federations]
        self.variates = np.zeros_like(self.global_parameters[:, layout.variates])
        self.memory: Array | None = None
        self.transform_states = [
            transform.create_state(self.global_parameters) for transform in batch.transforms
        ]
        self.participation_counts = np.zeros(len(federations), np.int64)
        self.step_counts = np.zeros(len(federations), np.int64)
        self.uplink_parameters: Floats | None = None
        if batch.uplink and batch.cell.scored_rows:
            self.uplink_parameters = context.initial_parameters[federations, layout.model]
        self.distortion_sums, self.distortion_counts = np.zeros((2, len(federations)))

    def get_persistent_state(self) -> dict[str, Array]:
        """Return, by name, the nonempty arrays that training changes and a later round reads."""
        arrays: dict[str, Array | None] = {
            "personal_parameters": self.personal_parameters,
            "variates": self.variates,
            "memory": self.memory,
            "participation_counts": self.participation_counts,
            "step_counts": self.step_counts,
            "distortion_sums": self.distortion_sums,
            "distortion_counts": self.distortion_counts,
        }
        arrays |= {f"transform {index}": state for index, state in enumerate(self.transform_states)}
        return {name: array for name, array in arrays.items() if array is not None and array.size}

    def build_context(
        self,
        batch: ClientBatch,
        round_number: int,
        replicas: ReplicaSelector = ALL_REPLICAS,
        finishing: bool = False,
    ) -> ClientContext:
        """Return the algorithm's input for `replicas`, with full models, personal parts included.

        `finishing` selects the input of `finish`, which has separate keys and no transforms.
        """
        parameters, is_personal = self.global_parameters[replicas], batch.block_context.is_personal
        if not finishing:
            for transform, state in zip(batch.transforms, self.transform_states, strict=True):
                parameters = transform.adjust_parameters(parameters, state[replicas])
        personal_parameters = self.personal_parameters[replicas]
        return ClientContext(
            round=round_number,
            rounds=batch.cell.preamble.rounds,
            model=batch.components.model,
            data=batch.data,
            clients=batch.client_indices[replicas],
            sets=batch.dataset_indices[replicas],
            held=merge_personal_parameters(is_personal, parameters, personal_parameters),
            memory=None if self.memory is None else self.memory[replicas],
            control_variates=merge_personal_parameters(is_personal, self.variates[replicas]),
            batch_keys=keys.fold_in(batch.epoch_keys[replicas], round_number, finishing),
            epoch_keys=batch.epoch_keys[replicas],
            earlier=self.participation_counts[replicas].copy(),
            step_counts=self.step_counts[replicas].copy(),
            own_keys=keys.fold_in(batch.client_rng_keys[replicas], round_number, finishing),
            is_local_only=batch.uplink is None,
            personal=is_personal,
        )

    def record_training(
        self,
        context: ClientContext,
        replicas: ReplicaSelector,
        update: Floats,
        memory: Array | None,
    ) -> Floats:
        """Record a round of training for `replicas`, and return the shared part of `update`.

        This stores the algorithm's `memory`, and applies the personal part of `update`.
        """
        self.participation_counts[replicas] += 1
        self.step_counts[replicas] = context.step_counts
        if memory is not None:
            if self.memory is None:
                shape = len(self.global_parameters), *memory.shape[1:]
                self.memory = np.zeros(shape, memory.dtype)
            self.memory[replicas] = memory
        if not self.personal_parameters.size:
            return update
        is_personal = context.personal
        self.personal_parameters[replicas] += update[:, : len(is_personal)][:, is_personal]
        return update.compress(~np.resize(is_personal, update.shape[1]), axis=1)


def merge_personal_parameters(
    is_personal: Mask, shared: Floats, personal: Floats | None = None
) -> Floats:
    """Expand `shared` [replica, coordinate] to full models.

    The positions that `is_personal` marks get `personal`, or zeros if it is None. Control variates
    follow the model, and get zeros at the same positions.
    """
    if not is_personal.any():
        return shared
    segment_count = shared.shape[1] // np.count_nonzero(~is_personal)
    vectors = np.zeros((len(shared), segment_count * len(is_personal)), np.float32)
    vectors[:, np.tile(~is_personal, segment_count)] = shared
    if personal is not None:
        vectors[:, np.flatnonzero(is_personal)] = personal
    return vectors
