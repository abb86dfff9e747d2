"""All that tests of public behaviour need of the package's insides.

Wherever a function takes a `model`, that is a `stoker.Model`, a pyfunc model or a scorer.
"""

from dataclasses import replace

from mlflow.pyfunc import PyFuncModel

import mlflow_stoker as stoker
from mlflow_stoker.deploy.local import checks
from mlflow_stoker.flavor.load import open_any
from mlflow_stoker.protocols.routes import routes_by_path
from mlflow_stoker.server import scoring
from mlflow_stoker.server.app import App
from mlflow_stoker.server.auth import Keys, Policy
from mlflow_stoker.server.service import Served
from tests.support.engine import scorer_in


def open_model(source, task=None, **settings):
    """From any source, without saving it, as `stoker serve` does."""
    return stoker.Model(open_any(str(source), settings, task=task))


def scorer_of(model):
    if isinstance(model, PyFuncModel):
        model = model.unwrap_python_model().model
    return scorer_in(model)


def make_app(*models, stalled_after=300, api_key=None, origins=(), policy=None, several=False):
    """The ASGI application of `stoker serve`, with these models loaded."""
    fixed = Policy(Keys([api_key]) if api_key else None, origins=origins)
    app = App(policy or (lambda: fixed), stalled_after, several=several)
    app.attach(*map(scorer_of, models))
    return app


def begin_request(model, path, body, stream=False):
    """The output processor of a request to a route, whose jobs have not been submitted."""
    route = routes_by_path()[path]
    context = Served(scorer_of(model)).contexts[route]
    return route.start(body, replace(context, stream=stream))


def invoke(model, body, content_type):
    """The body of the reply of `/invocations`."""
    return scoring.invoke(scorer_of(model), body, content_type)


def smoke_test(model):
    """Scores the row with which a deployment tries a new release, and raises if it fails."""
    return checks.smoke_test(scorer_of(model))
