import pytest
import torch
from torch.nn import functional as F

from moelm.train.loss import HeadCrossEntropy
from tests.helpers import relative_error


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)], ids=str)
def test_the_chunked_loss_and_its_gradients_equal_torch_s(dtype, tolerance, compiled):
    hidden, head = torch.randn(600, 8).to(dtype).requires_grad_(), torch.randn(9000, 8, requires_grad=True)
    targets = torch.randint(9000, (600,))

    def ours(*inputs):
        return HeadCrossEntropy.apply(*inputs)

    loss = (torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours)(hidden, head, targets)
    expected = F.cross_entropy(hidden.double() @ head.double().T, targets)
    found, wanted = ([each, *torch.autograd.grad(3 * each, [hidden, head])] for each in (loss, expected))
    assert max(map(relative_error, found, wanted)) < tolerance


def test_a_nearly_certain_token_keeps_its_gradient_in_bf16():
    hidden, head = torch.ones(1, 1, dtype=torch.bfloat16), torch.tensor([[8.0], [0], [0]], requires_grad=True)
    target = torch.tensor([0])
    found, wanted = (
        torch.autograd.grad(loss, head)[0]
        for loss in (HeadCrossEntropy.apply(hidden, head, target), F.cross_entropy(head.double().T, target))
    )
    torch.testing.assert_close(found, wanted, rtol=1e-2, atol=0)
