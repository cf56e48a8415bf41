"""Each way in which pluggy would silently ignore a hook."""

import pytest
import tensorflow as tf

import hookrl
from hookrl import HookRLError, hookimpl
from support import make, plugin


class Misspelt:
    @hookimpl
    def extra_los(self): ...


class KeywordOnly:
    @hookimpl
    def extra_loss(self, *, outputs): ...


class Kwargs:
    @hookimpl
    def extra_loss(self, **kwargs): ...


class MisspeltArgument:
    @hookimpl
    def extra_loss(self, output=None): ...


class Defaulted:
    @hookimpl
    def extra_loss(self, outputs=None): ...


class NoSelf:
    @hookimpl
    def extra_loss(outputs): ...


class Undecorated:
    def extra_loss(self): ...


class Fine:
    @hookimpl
    def extra_loss(self):
        return 0.0


class Override(Fine):
    def extra_loss(self): ...


class AlreadyTraced:
    @hookimpl
    @tf.function
    def extra_loss(self): ...


class TracedOutside:
    @tf.function
    @hookimpl
    def extra_loss(self): ...


class Forgetful:
    @hookimpl(wrapper=True)
    def loss(self):
        yield


class Generator:
    @hookimpl
    def loss(self):
        return (yield)


class NeverYields:
    @hookimpl(wrapper=True)
    def loss(self): ...


class First:
    @hookimpl(tryfirst=True)
    def loss(self): ...


class Last:
    @hookimpl(trylast=True)
    def loss(self): ...


class MakesVariable:
    @hookimpl
    def extra_loss(self):
        return tf.Variable(1.0) * 1


class BuildsLayer:
    @hookimpl
    def extra_loss(self, outputs):
        return tf.reduce_sum(tf.keras.layers.Dense(1)(outputs["q_values"]))


class KeepsTensor:
    @hookimpl
    def after_update(self, outputs):
        self.last = outputs["td_error"]


class VectorLoss:
    @hookimpl
    def extra_loss(self, outputs):
        return outputs["td_error"]


class BranchingWrapper:
    @hookimpl(wrapper=True)
    def loss(self):
        loss = yield
        return loss if loss > 0 else -loss


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (Misspelt(), "Misspelt.extra_los is marked @hookimpl.*Did you mean extra_loss"),
        (KeywordOnly(), "KeywordOnly.extra_loss takes outputs by keyword only"),
        (Kwargs(), r"Kwargs.extra_loss takes \*\*kwargs"),
        (MisspeltArgument(), "MisspeltArgument.extra_loss asks for output,.*Did you mean outputs"),
        (Defaulted(), "Defaulted.extra_loss gives outputs a default"),
        (NoSelf(), "NoSelf.extra_loss lacks self"),
        (Undecorated(), "Undecorated.extra_loss .* Put @hookimpl"),
        (Override(), "Override.extra_loss .* Put @hookimpl"),
        (AlreadyTraced(), "AlreadyTraced.extra_loss is a tf.function"),
        (TracedOutside(), "TracedOutside.extra_loss is a tf.function"),
        (Fine, r"Fine is a class.*write Fine\(\)"),
        (Forgetful(), "Forgetful.loss is a wrapper and returned nothing"),
        (Generator(), r"Generator.loss yields.*wrapper=True"),
        (NeverYields(), "NeverYields.loss .* never yields"),
        (First(), "First.loss sets tryfirst"),
        (Last(), "Last.loss sets trylast"),
        (object(), "object has no hooks"),
        (MakesVariable(), "MakesVariable.extra_loss creates a variable.*policy.track"),
        (BuildsLayer(), "BuildsLayer.extra_loss creates a variable"),
        (KeepsTensor(), "left a tensor in KeepsTensor.last"),
        (VectorLoss(), "VectorLoss.extra_loss must be a scalar"),
        (BranchingWrapper(), "(?s)BranchingWrapper.loss failed.*tf.cond"),
    ],
    ids=lambda value: "" if isinstance(value, str) else type(value).__name__,
)
def test_is_an_error_that_names_the_class_and_the_method(hook, message):
    with pytest.raises(HookRLError, match=message):
        make(hooks=[hook])


@pytest.mark.parametrize("name", ["loss", "td_target", "postprocess_trajectory"])
def test_overriding_a_hook_on_the_policy_class(name):
    with pytest.raises(HookRLError, match=f"Mine.{name} would never be called.*hooks="):
        type("Mine", (hookrl.get_policy("simple_q"),), {name: lambda self: 0})


def test_an_algorithm_without_a_loss():
    class Lossless(hookrl.Algorithm):
        Config, source = hookrl.ReplayConfig, hookrl.Replay

        @hookimpl
        def setup(self): ...

    hookrl.register_policy("lossless", Lossless)
    with pytest.raises(HookRLError, match="No plugin gives a loss for the objective 'main'"):
        make(algorithm="lossless")


@pytest.mark.parametrize("branches", [False, True])
def test_an_error_shows_the_users_own_line_first(branches):
    def extra_loss(outputs):
        scale = 1.0
        if branches and outputs["td_error"][0] > 0:
            scale = 2.0
        return scale * tf.matmul(outputs["q_values"], tf.ones([7, 7]))

    with pytest.raises(HookRLError) as caught:
        make(hooks=[plugin(extra_loss=extra_loss)])
    first, second = str(caught.value).splitlines()[:2]
    assert first.startswith("Mine.extra_loss failed at") and "test_mistakes.py" in first
    assert "tf.matmul(outputs" in second
