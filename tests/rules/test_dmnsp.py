import math

import pytest
import torch
from peft import get_peft_model
from torch import nn
from torch.testing import assert_close
from transformers import AutoModel

from hf_nullspace import NullSpaceAdapterConfig, UsageError, protect
from hf_nullspace.rules.dmnsp import log_coefficients, output_directions
from hf_nullspace.rules.probe import InputRecorder

WIDTH, LAYERS = 32, 3


class Loop:
    """A tiny CLIP under `protect`, in which each task pulls the embeddings of new noise towards new targets."""

    def __init__(self, checkpoint, optimizer=torch.optim.AdamW, **settings):
        torch.manual_seed(0)
        self.model = get_peft_model(AutoModel.from_pretrained(checkpoint), NullSpaceAdapterConfig(bottleneck=8)).eval()
        self.parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.optimizer = optimizer(self.parameters.values(), lr=1e-2)
        self.handle = protect(self.model, self.optimizer, "dmnsp", **{"p": 0.07} | settings)
        self.method = self.handle.method

    def loss(self, batch):
        text = self.model.get_text_features(torch.tensor([[2, 9, 3]])).pooler_output
        return (self.model.get_image_features(batch[0]).pooler_output + text - batch[1]).square().mean()

    def step(self, batch):
        """The gradients before and after projection."""
        self.optimizer.zero_grad()
        self.loss(batch).backward()
        raw = {p: p.grad.clone() for p in self.parameters.values()}
        self.optimizer.step()
        return raw, {p: p.grad for p in raw}

    def learn(self, num_tasks):
        for _ in range(num_tasks):
            batch = new_batch()
            self.step(batch), self.step(batch)
            self.handle.end_task([batch], self.loss)
        return self


def new_batch():
    return torch.randn(4, 3, 32, 32), torch.randn(4, 24)


def test_the_single_scope_removes_a_layers_own_directions(clip):
    loop = Loop(clip, scope="single").learn(1)
    raw, projected = loop.step(new_batch())
    for name in loop.method.up:
        (U,), down, up = (
            loop.method.principal_directions(name),
            loop.method.down[name].weight,
            loop.method.up[name].weight,
        )
        assert (projected[down] @ U).norm() < 1e-5 * (raw[down] @ U).norm()
        assert (U.T @ projected[up]).norm() < 1e-5 * (U.T @ raw[up]).norm()


def test_m_is_the_projections_of_all_layers_in_turn(clip):
    loop = Loop(clip, scope="multi").learn(3)
    G = expected = torch.randn(8, WIDTH).double()
    for name in loop.method.up:
        bases = [U.double() for U in loop.method.principal_directions(name)]
        expected = expected @ (sum(torch.eye(WIDTH) - U @ U.T for U in bases) / 3)

    (M,) = set(loop.method.operators().values())
    assert_close(M(G), expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    ("optimizer", "settings", "gain"),
    [
        (torch.optim.AdamW, {"scope": "multi"}, None),
        (torch.optim.AdamW, {}, "g"),
        (torch.optim.AdamW, {"zeta": 1e4}, 1e6),
        (torch.optim.SGD, {}, 1),
    ],
)
def test_gradients_are_projected_and_scaled(optimizer, settings, gain, clip):
    loop = Loop(clip, optimizer, **settings).learn(2)
    raw, projected = loop.step(new_batch())
    M = next(iter(loop.method.operators().values())).matrix_II.float()
    factors = torch.ones(LAYERS)
    if gain:
        c = loop.method.memory["log_coefficients"].exp()
        g = c.prod() ** (1 / LAYERS)
        factors = (c / g * (g if gain == "g" else gain)).float()
        assert len(set(c.tolist())) == LAYERS

    for name, factor in zip(loop.method.up, factors, strict=True):
        down, up = loop.method.down[name].weight, loop.method.up[name].weight
        assert_close(projected.pop(down) / factor, raw.pop(down) @ M)
        assert_close(projected.pop(up) / factor, M.T @ raw.pop(up))
    assert len(raw) == 2 * LAYERS + 4 * 2  # the vision biases, and all of the text adapters
    assert all(torch.equal(projected[p], raw[p]) for p in raw)


def test_coefficients_worked_numbers():
    # U = e1 is completed by e2 and e3, so a vector's cosines are its second and third entries.
    U = torch.eye(3)[:, :1]
    leading = torch.tensor([[0, 0.6, 0.8], [1, 0, 0]], dtype=torch.float64).T
    log_zeta = math.log(30)
    assert log_coefficients(leading, [[U], [U]], 0.5, 30).tolist() == pytest.approx(
        [2 * (log_zeta - 0.8), 2 * log_zeta]
    )
    assert log_coefficients(leading, [[U, U]], 0.75, 30).tolist() == pytest.approx([log_zeta - 2.2 / 3, log_zeta])


def test_directions_are_those_of_the_outputs_up_to_their_rank():
    torch.manual_seed(0)
    layer = nn.Linear(4, WIDTH).double()
    recorder = InputRecorder({"up": layer})
    Z = layer(torch.randn(6, 17, 4).double().relu()).detach().flatten(0, 1)
    gram = recorder.grams()["up"]

    U, expected = output_directions(layer, gram, 3), torch.linalg.svd(Z).Vh[:3].T
    assert_close((U.T @ expected).abs(), torch.eye(3).double())
    assert output_directions(layer, gram, 10).shape == (WIDTH, 5)


def test_a_hundred_tasks_stay_finite_and_keep_learning(clip):
    loop = Loop(clip, zeta=1e6).learn(99)
    weights = [layer.weight for layer in [*loop.method.down.values(), *loop.method.up.values()]]
    before = [weight.clone() for weight in weights]
    loop.learn(1)

    moments = [value for state in loop.optimizer.state.values() for value in state.values()]
    assert all(tensor.isfinite().all() for tensor in [*loop.parameters.values(), *moments])
    assert all((weight - old).abs().max() > 1e-3 for weight, old in zip(weights, before, strict=True))


def test_freeze_after_holds_the_protected_weights_and_nothing_else(clip):
    loop = Loop(clip, freeze_after=2).learn(1)
    for frozen in (False, True):
        before = {name: p.clone() for name, p in loop.parameters.items()}
        held = {name for name, p in loop.learn(1).parameters.items() if torch.equal(p, before[name])}
        assert held == {name for name in before if frozen and "vision_model" in name and name.endswith("weight")}


def test_the_state_grows_by_r_times_d_per_layer_and_task(clip):
    loop = Loop(clip)
    sizes = [sum(tensor.numel() for tensor in loop.learn(1).method.memory.values()) for _ in range(3)]
    assert sizes == [2 * WIDTH * LAYERS * tasks for tasks in (1, 2, 3)]


def test_untrained_adapters_have_no_directions_and_go_on(clip):
    loop = Loop(clip)
    loop.handle.end_task([new_batch()], loop.loss)
    assert all(tensor.shape == (WIDTH, 0) for tensor in loop.method.memory.values())
    assert all(p.isfinite().all() for p in loop.learn(1).parameters.values())


def test_a_model_without_adapters_is_refused():
    model = nn.Linear(2, 2)
    with pytest.raises(UsageError, match="vision adapters"):
        protect(model, torch.optim.SGD(model.parameters()), "dmnsp")
