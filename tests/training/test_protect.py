import copy

import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.testing import assert_close

from hf_nullspace import UsageError, protect
from tests.support import assert_identical

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.1),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1),
    "fused": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1, fused=True),
}


def conv_net():
    torch.manual_seed(0)
    convolution = [nn.Conv2d(3, 4, 3, stride=2, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*convolution, nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 3))


def batch(seed, size=6):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(size, 3, 8, 8, generator=generator), torch.randint(3, (size,), generator=generator)


def loss_of(model):
    return lambda batch: nn.functional.cross_entropy(model(batch[0]), batch[1])


def train(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        loss_of(model)(batch(seed)).backward()
        optimizer.step()


def leaks(model, before, handle):
    """For each layer, the share of its weight change that lies along the protected directions."""
    changes = {
        name: (weight - before[name]).flatten(1).double()
        for name, weight in model.state_dict().items()
        if weight.ndim > 1
    }
    operators = handle.method.operators()
    assert len(operators) == 3
    return [
        float((changes[f"{name}.weight"] @ P.basis_IK).norm() / changes[f"{name}.weight"].norm())
        for name, P in operators.items()
    ]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("precision", ["no", "bf16", "scaler"])
@pytest.mark.parametrize("protect_first", [False, True])
def test_nothing_leaks_under_accumulation_clipping_and_mixed_precision(optimizer, precision, protect_first):
    accelerator = Accelerator(
        cpu=True, gradient_accumulation_steps=3, mixed_precision=precision.replace("scaler", "no")
    )
    if precision == "scaler":
        # As under fp16. The first steps overflow and are skipped.
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-60)
    model = conv_net()
    optimizer = OPTIMIZERS[optimizer](model.parameters())
    handle = protect(model, optimizer) if protect_first else None
    model, optimizer = accelerator.prepare(model, optimizer)
    handle = handle or protect(model, optimizer)

    def learn(seeds):
        for seed in seeds:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model)(batch(seed)) * (1e3 if precision == "scaler" else 1))
                if accelerator.sync_gradients and precision != "scaler":
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()

    handle.end_task([batch(0)], loss_of(model))
    before = copy.deepcopy(model.state_dict())
    learn(range(1, 19))

    assert max(leaks(model, before, handle)) < 1e-5
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter, before[name]) == (parameter.ndim == 1), name
    assert precision != "scaler" or accelerator.scaler.get_scale() < 2.0**127


def test_adam_undoes_a_projected_gradient():
    model = conv_net()
    optimizer = OPTIMIZERS["adamw"](model.parameters())
    handle = protect(model, optimizer, project="gradient")
    handle.end_task([batch(0)], loss_of(model))
    before = copy.deepcopy(model.state_dict())
    train(model, optimizer, range(1, 5))
    assert min(leaks(model, before, handle)) > 0.01


@pytest.mark.parametrize("moment", ["gradient", "update"])
@pytest.mark.parametrize("with_closure", [False, True])
def test_a_plain_sgd_step_is_the_gradient_times_p(moment, with_closure):
    model = conv_net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    handle = protect(model, optimizer, project=moment)
    for seed in (0, 1):  # after two tasks P is soft, so projecting twice would show
        handle.end_task([batch(seed)], loss_of(model))
    weight, (S, strength) = model[4].weight, vars(handle.method.operators()["4"]).values()
    (G,) = torch.autograd.grad(loss_of(model)(batch(2)), weight)
    expected = weight.detach() - 0.1 * G @ (torch.eye(64) - S @ torch.diag(strength) @ S.T).float()

    if with_closure:
        optimizer.step(lambda: loss_of(model)(batch(2)).backward())
    else:
        train(model, optimizer, [2])
    assert strength.min() < 1
    assert_close(weight.detach(), expected)


@pytest.mark.parametrize("method", ["gpcns", "gpm", "sgp+gpcns"])
def test_a_conv_net_of_the_users_own_keeps_its_biases_norms_and_protected_directions(method):
    torch.manual_seed(0)
    nn = torch.nn
    layers = [nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 6, 3), nn.Flatten(), nn.Linear(96, 2)]
    model, accelerator = nn.Sequential(*layers), Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    handle = protect(model, optimizer, method, epsilon=0.7)

    def loss_fn(images):
        return nn.functional.cross_entropy(model(images), torch.arange(8) % 2)

    for task in range(2):
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        operators = handle.method.operators()
        for images in torch.randn(10, 8, 3, 8, 8) + task:
            accelerator.backward(loss_fn(images))
            optimizer.step(), optimizer.zero_grad()
        handle.end_task([images], loss_fn)

    changes = {name: tensor - before[name] for name, tensor in model.state_dict().items()}
    assert {name for name in changes if changes[name].any()} == {
        "0.weight",
        "3.weight",
        "5.weight",
        "1.num_batches_tracked",
    }
    for name, operator in operators.items():
        change = changes[f"{name}.weight"].flatten(1).double()
        assert (change @ operator.basis_IK).norm() < 1e-4 * change.norm()
    handle.remove()
    assert len(operators) == 3 and layers[1].momentum == 0.1


def test_the_first_task_is_plain_training():
    plain, guarded = conv_net(), conv_net()
    optimizers = [OPTIMIZERS["adamw"](model.parameters()) for model in (plain, guarded)]
    protect(guarded, optimizers[1])
    for model, optimizer in zip((plain, guarded), optimizers, strict=True):
        train(model, optimizer, range(3))
    assert_identical(guarded.state_dict(), plain.state_dict())


def test_end_task_measures_in_float32_and_changes_nothing():
    memories = []
    for bf16 in (False, True):
        model = conv_net().eval()
        optimizer = torch.optim.SGD(model.parameters())
        if bf16:
            model, optimizer = Accelerator(cpu=True, mixed_precision="bf16").prepare(model, optimizer)
        handle, before = protect(model, optimizer), copy.deepcopy(model.state_dict())
        with torch.no_grad():
            handle.end_task((batch(seed) for seed in (0, 1)), loss_of(model))
        memories.append(handle.state_dict())

        assert_identical(model.state_dict(), before)
        assert not any(module.training for module in model.modules())
        assert all(parameter.grad is None for parameter in model.parameters())
    assert_identical(*memories)


def test_unequal_batches_equal_one_batch():
    x, y = batch(0, size=9)
    spectra = []
    for batches in ([(x, y)], [(x[:7], y[:7]), (x[7:], y[7:])]):
        model = conv_net()
        model[1] = nn.Identity()
        handle = protect(model, torch.optim.SGD(model.parameters()))
        handle.end_task(batches, loss_of(model))
        spectra.append(handle.state_dict()["4/gradients/sigma"])
    assert_close(*spectra, atol=1e-6, rtol=0)


@pytest.mark.parametrize("registered", [False, True])
def test_the_state_goes_through_save_state(registered, tmp_path):
    def session():
        accelerator, model = Accelerator(cpu=True), conv_net()
        model, optimizer = accelerator.prepare(model, OPTIMIZERS["adamw"](model.parameters()))
        handle = protect(model, optimizer)
        if registered:
            accelerator.register_for_checkpointing(handle)
        return accelerator, model, optimizer, handle

    accelerator, model, optimizer, handle = session()
    train(model, optimizer, range(3))
    handle.end_task([batch(0)], loss_of(model))
    accelerator.save_state(tmp_path)
    train(model, optimizer, range(3, 6))

    accelerator, resumed, optimizer, resumed_handle = session()
    accelerator.load_state(tmp_path)
    train(resumed, optimizer, range(3, 6))
    assert_identical(resumed_handle.state_dict(), handle.state_dict())
    assert_identical(resumed.state_dict(), model.state_dict())


def test_attach_and_remove():
    model = conv_net()
    handle = protect(model, torch.optim.SGD(model.parameters()))
    handle.end_task([batch(0)], loss_of(model))
    before, optimizer = copy.deepcopy(model.state_dict()), OPTIMIZERS["adamw"](model.parameters())

    with pytest.raises(UsageError, match="attach"):
        train(model, optimizer, [1])
    assert all(torch.equal(parameter, before[name]) for name, parameter in model.named_parameters())
    handle.attach(optimizer)
    train(model, optimizer, [1, 2])
    assert max(leaks(model, before, handle)) < 1e-5
    handle.remove()
    train(model, optimizer, [3, 4])
    assert min(leaks(model, before, handle)) > 0.01


def test_excluded_layers_train_freely():
    model = conv_net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    handle = protect(model, optimizer, exclude_modules="6")
    handle.end_task([batch(0)], loss_of(model))
    bias = model[6].bias.clone()
    train(model, optimizer, [1])
    assert set(handle.method.operators()) == {"0", "4"}
    assert not torch.equal(model[6].bias, bias)


def test_a_non_finite_gradient_is_named_and_leaves_the_memory():
    model = conv_net()
    handle = protect(model, torch.optim.SGD(model.parameters()))
    handle.end_task([batch(0)], loss_of(model))
    before = copy.deepcopy(handle.state_dict())
    with pytest.raises(UsageError, match="NaN or infinity in the gradient of 0"):
        handle.end_task([batch(1)], lambda batch: loss_of(model)(batch) * torch.nan)
    assert_identical(handle.state_dict(), before)


def test_a_memory_of_other_layers_is_refused():
    model, other = conv_net(), nn.ModuleDict({"fc": nn.Linear(2, 2)})
    handle = protect(model, torch.optim.SGD(model.parameters()))
    handle.end_task([batch(0)], loss_of(model))
    with pytest.raises(UsageError, match="layers that this model does not have"):
        protect(other, torch.optim.SGD(other.parameters())).load_state_dict(handle.state_dict())


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Sequential(nn.Conv2d(4, 4, 1, groups=2)), {}, "0 is a grouped convolution"),
        (nn.LayerNorm(3), {}, "no trainable linear"),
        (conv_net(), {"exclude_modules": "head"}, "matches no layer"),
        (conv_net(), {"method": "zero_shot"}, "trains nothing"),
        (conv_net(), {"alpah": 1}, "Did you mean 'alpha'"),
        (conv_net(), {"method": "gpcsn"}, "Did you mean 'gpcns'"),
    ],
)
def test_mistakes_are_named(model, options, message):
    with pytest.raises(UsageError, match=message):
        protect(model, torch.optim.SGD(model.parameters()), **options)
