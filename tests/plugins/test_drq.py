import numpy as np
import pytest
from gymnasium import spaces

from hookrl import HookRLError
from support import EAGER, Seen, make

SIDE = np.arange(7)
# Each pixel tells its row and its column.
GRID = (10 * SIDE[:, None] + SIDE).astype(np.uint8)
IMAGES = {
    "grey": (GRID, lambda image: image),
    "channels last": (np.stack([GRID] * 3, -1), lambda image: image[..., 2]),
    "channels first": (np.stack([GRID] * 3), lambda image: image[2]),
}


def shift_of(image):
    """The shift of a grid, which must be that of a crop from the grid with its edges repeated."""
    down, right = np.subtract(divmod(int(image[3, 3]), 10), 3)
    padded = np.pad(GRID, 2, mode="edge")
    np.testing.assert_array_equal(image, padded[2 + down : 9 + down, 2 + right : 9 + right])
    return down, right


@pytest.mark.parametrize("kind", IMAGES)
def test_each_image_is_a_crop_of_its_padded_self(kind):
    image, plane = IMAGES[kind]
    space = spaces.Dict(image=spaces.Box(0, 255, image.shape, np.uint8), x=spaces.Box(0, 9, (6,)))
    seen, rows = Seen("obs", "new_obs"), 300
    policy = make({**EAGER, "extensions.drq.pad": 2}, ["drq", seen], obs=space)
    obs = {"image": np.stack([image] * rows), "x": np.tile(SIDE[:6], (rows, 1))}
    zeros = np.zeros(rows, int)
    steps = {"actions": zeros, "rewards": zeros, "terminateds": zeros}
    policy.learn_on_batch({"obs": obs, "new_obs": obs, **steps})
    (batch,) = seen.batches
    now, later = ([shift_of(plane(x)) for x in batch[name]["image"]] for name in batch)
    assert set(now) == {(down, right) for down in range(-2, 3) for right in range(-2, 3)}
    assert np.mean([one == other for one, other in zip(now, later, strict=True)]) < 0.1
    np.testing.assert_array_equal(batch["obs"]["x"], obs["x"])


def test_it_needs_an_image():
    with pytest.raises(HookRLError, match="drq needs an image"):
        make({}, ["drq"])
