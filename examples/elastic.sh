#!/bin/sh
# One node of an elastic training of 1 to 3 nodes. Run it in several terminals, end and start some, and watch the
# others carry on from the last checkpoint. The first one started is the lead.
exec ptlaunch --nnodes 1:3 --rdzv-backend c10d --rdzv-endpoint "${ENDPOINT:-localhost:29400}" \
  -- python "$(dirname "$0")/train.py" --steps 2000 --step-seconds 0.05 --save-every 20 \
  --checkpoint checkpoints/elastic.pt "$@"
