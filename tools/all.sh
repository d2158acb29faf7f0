#!/usr/bin/env bash
# The slower suites: frameworks, other versions, and Windows under Wine.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

status=0
python3 dev.py frameworks || status=1
tools/versions.sh || status=1
tools/wine.sh || status=1
exit $status
