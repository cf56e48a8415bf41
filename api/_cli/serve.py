"""Answer a live system's calls over HTTP with a saved policy, which may go on learning."""

import argparse
import os
import signal
import socket

import hookrl
from hookrl._cli import common, reopening
from hookrl.core.base.errors import ConfigError, HookRLError, import_extra

_TOKEN = "HOOKRL_TOKEN"
# A body may have this many bytes, and so many more for each number of an observation.
_BYTES, _BYTES_A_NUMBER = 1_000_000, 32
_SHORTEST_TOKEN = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reopening.add_policy(parser)
    parser.add_argument(
        "--learn", action="store_true", help="learn from the calls, and keep that run in DIR"
    )
    parser.add_argument(
        "--explore",
        action=argparse.BooleanOptionalAction,
        help="explore as in training (default: with --learn)",
    )
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help=f"the address to listen on; any but this machine's own needs a token in {_TOKEN}",
    )
    common.add_count(parser, "--port", 0, "the port; 0 for any free one (default: 8000)", 8000)
    parser.add_argument(
        "--reward-timeout",
        metavar="S",
        help="seconds after which a decision without its reward is dropped (default: a week)",
    )


def run(arguments: argparse.Namespace) -> None:
    import_extra("fastapi", "serve", "hookrl serve")
    uvicorn = import_extra("uvicorn", "serve", "hookrl serve")
    from hookrl._server import LOCAL_HOSTS, make_app

    token = _token(arguments.host, arguments.host in LOCAL_HOSTS)
    if arguments.best and arguments.learn:
        raise ConfigError("--learn goes on from the latest policy. Copy best/, and serve the copy.")
    reopening.description(arguments.folder)
    with _bound(arguments.host, arguments.port) as listener:
        policy = reopening.load_policy(arguments)
        from gymnasium.spaces import flatdim

        from hookrl.core.policy.policy import parts_of

        if isinstance(policy, hookrl.Team):
            raise HookRLError("hookrl serve takes one policy. Save the team's policies one by one.")
        settings = {"learn": arguments.learn, "explore": arguments.explore}
        if arguments.reward_timeout is not None:
            settings["reward_timeout"] = arguments.reward_timeout
        live = hookrl.Live(policy, arguments.folder if arguments.learn else None, **settings)
        try:
            spaces = policy.observation_space, policy.action_space
            numbers = flatdim(parts_of(policy).codecs.observations.space)  # As they are padded.
            app = make_app(live, spaces, token, _BYTES + _BYTES_A_NUMBER * numbers)
            config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none")
            # uvicorn raises the signal again once it has stopped, which is before the save.
            signal.signal(signal.SIGTERM, lambda *_: None)
            listener.listen()
            host, port = listener.getsockname()[:2]
            address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
            print(f"serving on {address}, and describing the calls at {address}/docs", flush=True)
            uvicorn.Server(config).run([listener])
        finally:
            live.close(wait=False)


def _token(host: str, is_local: bool) -> str | None:
    """Not a flag, which other users of the machine could read."""
    token = os.environ.get(_TOKEN, "").strip()
    if not is_local and len(token) < _SHORTEST_TOKEN:
        raise ConfigError(
            f"Other machines may reach {host}, so it needs a token of at least {_SHORTEST_TOKEN} "
            f"characters, in the environment variable {_TOKEN}."
        )
    return token or None


def _bound(host: str, port: int) -> socket.socket:
    """It refuses connections until the policy is ready, and yet fails at once on a taken port."""
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    try:
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise HookRLError(f"Cannot listen on {host}, port {port}: {error}. Try --port.") from None
    return listener
