"""nerfstudio's own field, unmodified, through `install()`. It runs if nerfstudio is installed."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RAYS, SAMPLES, STEPS = 256, 32, 300


def scene(p, direction):
    """The density and the colour of two striped balls, which look brighter from above."""
    centres = p.new_tensor([[0.3, 0, 0.1], [-0.35, 0.1, -0.2]])
    distance = (p[..., None, :] - centres).norm(dim=-1).amin(-1, keepdim=True) - 0.4
    colour = (0.5 + 0.4 * torch.sin(7 * p.roll(1, -1))) * (0.8 - 0.2 * direction[..., 2:])
    return 40 * torch.sigmoid(-40 * distance), colour


def ray_samples(count):
    """Points along rays from a sphere around the scene towards its middle."""
    from nerfstudio.cameras.rays import RayBundle

    unit = torch.nn.functional.normalize
    origins = 2 * unit(torch.randn(count, 3, device=DEVICE))
    directions = unit(1.4 * torch.rand_like(origins) - 0.7 - origins)
    ones = torch.ones_like(origins[:, :1])
    steps = torch.arange(SAMPLES + 1).to(ones) + torch.rand_like(ones)
    edges = 1 + 2 * steps[..., None] / SAMPLES
    rays = RayBundle(origins, directions, pixel_area=ones, camera_indices=0 * ones.long())
    return rays.get_ray_samples(edges[:, :-1], edges[:, 1:])


def squared_error(field, samples):
    from nerfstudio.field_components.field_heads import FieldHeadNames

    def render(density, colour):
        return (samples.get_weights(density) * colour).sum(-2)

    wanted = render(*scene(samples.frustums.get_positions(), samples.frustums.directions))
    found = field(samples)
    rendered = render(found[FieldHeadNames.DENSITY], found[FieldHeadNames.RGB])
    return (rendered - wanted).square().mean()


def psnr(implementation):
    """The quality of new rays, after training."""
    from nerfstudio.fields.nerfacto_field import NerfactoField

    torch.manual_seed(0)
    box = torch.tensor([[-1.0] * 3, [1.0] * 3])
    sizes = {"num_levels": 8, "max_res": 128, "log2_hashmap_size": 15}
    field = NerfactoField(box, 1, implementation=implementation, **sizes).to(DEVICE)
    ours = [x for x in field.modules() if type(x).__module__.startswith("jitcore.")]
    assert len(ours) == (4 if implementation == "tcnn" else 0)
    adam = torch.optim.Adam(field.parameters(), lr=0.01, eps=1e-15)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, STEPS)
    torch.manual_seed(1)
    for _ in range(STEPS):
        adam.zero_grad()
        (128 * squared_error(field, ray_samples(RAYS))).backward()
        adam.step()
        schedule.step()
    return -10 * squared_error(field, ray_samples(4096)).log10().item()


@pytest.mark.skipif(importlib.util.find_spec("nerfstudio") is None, reason="needs nerfstudio")
def test_nerfacto_learns_as_well_as_with_its_own_implementation():
    # In its own process, since nerfstudio looks for tinycudann once, when it is imported.
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    printed = subprocess.check_output([sys.executable, __file__], env=env, text=True)
    ours, theirs = map(float, printed.split()[-2:])
    assert ours > max(theirs - 0.5, 28)


if __name__ == "__main__":
    import jitcore.tcnn

    jitcore.tcnn.install()
    print(psnr("tcnn"), psnr("torch"))
