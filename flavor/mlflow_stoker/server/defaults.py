"""What every server, and our client of one, has in common. This module is quick to import."""

HOST = "127.0.0.1"
PORT = 5000
TIMEOUT = 600  # seconds for a request, unless the settings give a `timeout`
STALLED_AFTER = 300  # seconds of work without a finished step
FORMS = ("dataframe_split", "dataframe_records", "inputs", "instances")  # of /invocations' JSON
