"""The keywords that type checkers know are the ones that work. Slow tests run mypy."""

import inspect
import typing

import pytest

import apex_replay as ar
from apex_replay._base_actor import ActorOptions, AutoresetMode, SequenceActorOptions
from apex_replay._recording.autoreset import MODES
from apex_replay._sampling.reader import NORMALIZATIONS, Normalization
from apex_replay_server.config.keywords import ServeKeywords
from apex_replay_server.config.logs import FORMATS
from apex_replay_server.config.settings import SAMPLERS, ServiceSettings, TableSettings


def choices(annotation):
    """Of `Literal[...] | something`."""
    return set(typing.get_args(typing.get_args(annotation)[0]))


@pytest.mark.parametrize(
    ("kind", "options"), [(ar.Actor, ActorOptions), (ar.SequenceActor, SequenceActorOptions)]
)
def test_for_env_is_typed_as_the_constructor_is(kind, options):
    parameters = inspect.signature(kind.__init__).parameters.values()
    wanted = {each.name: each.annotation for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert options.__annotations__ == wanted


def test_a_server_is_typed_with_every_option_and_choice():
    typed = ServeKeywords.__annotations__
    assert set(typed) == {
        *ServiceSettings.model_fields,
        *TableSettings.model_fields,
        "config",
        "tables",
    }
    assert (choices(typed["sampler"]), choices(typed["log_format"])) == ({*SAMPLERS}, {*FORMATS})


def test_a_clients_choices_are_all_typed():
    assert (choices(AutoresetMode), typing.get_args(Normalization)) == ({*MODES}, NORMALIZATIONS)
