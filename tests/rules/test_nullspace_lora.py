import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.testing import assert_close

from hf_nullspace import ContinualClassifier, protect, split_tasks
from hf_nullspace.heads.losses import Prototypes, ThinnedModel
from hf_nullspace.rules.nullspace_lora import Moments
from tests.support import colours, start


def matrix(moments, weight, softness):
    operator, scale = moments.operator(weight, softness)
    return scale * operator(torch.eye(len(moments.basis_IK)))


def soft(gram, weight, softness):
    return torch.linalg.inv(torch.eye(len(gram)) + weight * gram / (softness * gram.diag().mean()))


def test_the_directions_left_out_share_their_mean():
    # The eigenvalues 9, 2 and 1 have the mean 4, and the last two are kept as 1.5 each.
    moments = Moments.summed(None, torch.diag(torch.tensor([9.0, 2, 1]).sqrt()), 1)
    assert_close(matrix(moments, 2, 0.5), torch.diag(torch.tensor([1 / 10, 1 / 2.5, 1 / 2.5])))


def test_with_all_directions_two_tasks_give_the_projector_of_their_sum():
    torch.manual_seed(0)
    first, second = torch.randn(2, 30, 6) * torch.tensor([5, 3, 1, 1, 0.5, 0.1])
    moments = Moments.summed(Moments.summed(None, first, 6), second, 6)
    assert_close(matrix(moments, 3, 0.2), soft(first.T @ first + second.T @ second, 3, 0.2), atol=1e-4, rtol=0)


def test_a_stock_lora_trains_as_the_product_q_b_a_p_would():
    torch.manual_seed(0)
    model = get_peft_model(nn.Sequential(nn.Linear(5, 4)), LoraConfig(r=2, lora_alpha=2, target_modules=["0"]))
    layer, (old, new), (pull, target) = model.base_model.model[0], torch.randn(2, 20, 5), torch.randn(2, 20, 4)
    stock = [layer.lora_A.default.weight, layer.lora_B.default.weight]
    A, B = (weight.detach().clone().requires_grad_() for weight in stock)
    optimizer, plain = (torch.optim.AdamW(weights, lr=0.05, weight_decay=0) for weights in (stock, [A, B]))
    settings = {"input_softness": 0.05, "output_softness": 0.2, "full_rate": False}
    handle = protect(model, optimizer, "nullspace_lora", **settings)
    handle.end_task([old], lambda x: (model(x) * pull).sum())

    P, Q = soft(old.T @ old, 0.1, 0.05), soft(pull.T @ pull, 0.1, 0.2)
    optimizer.step()  # with no gradients, it only starts A from A P
    for _ in range(5):
        (model(new) - target).square().mean().backward()
        (layer.base_layer(new) + new @ (Q @ B @ A @ P).T - target).square().mean().backward()
        for one in (optimizer, plain):
            one.step()
            one.zero_grad()
    assert (Q @ B @ A @ P).norm() > 0.01
    assert_close(stock[1] @ stock[0], Q @ B @ A @ P, atol=1e-5, rtol=0)


def test_training_is_skipped_where_the_frozen_head_leaves_nothing_to_gain(clip):
    (easy,) = split_tasks(colours(train=24), 1, max_classes=2)
    muddled = easy["train"].map(lambda row, index: {"label": index // 2 % 2}, with_indices=True)
    steps = [ContinualClassifier.from_base(clip, disable_tqdm=True).learn(data).steps for data in (easy, muddled)]
    assert steps[0] == 0 < steps[1]


def test_only_the_first_update_that_is_kept_must_show_a_gain(clip, tasks, monkeypatch):
    asked, verdicts = [], iter([False, False, False, True, True])

    def judge(candidate, frozen, min_gain):
        asked.append(min_gain * len(candidate.tried_N))
        return next(verdicts)

    monkeypatch.setattr("hf_nullspace.heads.gaussian.improves_on", judge)
    classifier = start(clip, "nullspace_lora", {"guard": True, "min_gain": 0, "max_harm": 2})
    assert [classifier.learn(task).method["update_kept"] for task in tasks] == [0, 1, 1]
    assert min(asked[:4]) > 0 and asked[4] == pytest.approx(-2)


@pytest.mark.parametrize("family", ["clip", "siglip", "vit", "dinov2"])
def test_training_sees_the_first_token_and_a_share_of_the_others(family, checkpoints):
    backbone, seen = start(checkpoints[family], "nullspace_lora").backbone, []
    backbone._stack[1].register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0]))
    model = ThinnedModel(backbone, Prototypes(torch.randn(2, backbone.size)), 0.5)
    pixels, labels = torch.randn(2, 3, 32, 32), torch.tensor([0, 1])
    for training in (False, True):
        model.train(training)(pixels, labels)
    whole, thinned = seen
    places = (thinned[:, :, None] == whole[:, None]).all(3).nonzero()[:, 2].view(2, -1)
    assert places.shape[1] == (whole.shape[1] + 1) // 2 and not places[:, 0].any() and not torch.equal(*places)
