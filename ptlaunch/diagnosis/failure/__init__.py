"""Why a worker or an attempt failed."""
