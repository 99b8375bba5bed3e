"""Amazon SageMaker. A custom entrypoint gets no SM_* variables, only the resource file."""

from ptlaunch.model.claims import Claim, Claims
from ptlaunch.model.finding import bad_setting
from ptlaunch.platforms.environment import Environment, json_of

NAME = "sagemaker"
RESOURCE_FILE = "/opt/ml/input/config/resourceconfig.json"


def read(env: Environment) -> Claims | None:
    if listed := env.claim("SM_HOSTS"):
        hosts, current = json_of(listed), env.text("SM_CURRENT_HOST")
    elif (text := env.read(RESOURCE_FILE)) is not None:
        config = json_of(listed := Claim(text, RESOURCE_FILE))
        hosts, current = (
            (config.get("hosts"), config.get("current_host", "")) if isinstance(config, dict) else (None, "")
        )
    else:
        return None
    # The toolkit sorts as text, so algo-10 comes before algo-2.
    names = sorted(str(host).lower() for host in hosts) if isinstance(hosts, list) else []
    if str(current).lower() not in names:
        raise bad_setting(
            f"the hosts in {listed.source} ({hosts}) do not include the current host, {current!r}",
            "restore them and SM_CURRENT_HOST, or give the job's shape with --nnodes, --node-rank and --master-addr",
        )
    return Claims(
        NAME,
        Claim(str(len(names)), listed.source),
        Claim(str(names.index(str(current).lower())), listed.source),
        Claim(names[0], listed.source),
        job=env.claim("TRAINING_JOB_NAME"),
        hosts=tuple(names),
        dns_hint="SageMaker's DNS can lag for minutes after the containers start",
    )
