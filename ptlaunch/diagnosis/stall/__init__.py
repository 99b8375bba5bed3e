"""Why a job has stopped moving."""
