#!/usr/bin/env bash
# Run the kernel tests on the versions that nbguard supports, at 12 minutes a stack. Needs micromamba.
# Usage: tools/versions.sh [oldest|colab|middle|newest-torch|newest]... [-- pytest options]
set -euo pipefail
cd "$(dirname "$0")/.."
home=${NBGUARD_ENVIRONMENTS:-$PWD/.environments}

# What conda-forge supplies, and after the bar what pip does.
declare -A stacks=(
  [oldest]="python=3.10 pytorch-cpu=2.0 numpy<2 mkl<2024.1 | ipykernel==6.17.* ipython==7.34.* ipywidgets==7.7.* jupyter-client==7.4.* psutil==5.9.* cloudpickle==3.0.* fasteners==0.19 xxhash==3.4.* jinja2==3.0.* traitlets==5.7.* nvidia-ml-py==12.535.* py-spy==0.4.0 setuptools<70"
  [colab]="python=3.13 pytorch-cpu numpy | --requirement=tests/hosted/pins.txt"
  [middle]="python=3.12 pytorch-cpu=2.6 numpy | ipykernel==6.29.* ipython==9.*"
  [newest-torch]="python=3.13 pytorch-cpu numpy | ipykernel>=7 ipython>=9"
  [newest]="python=3.14 pytorch-cpu numpy | ipykernel>=7 ipython>=9"
)

names=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do names+=("$1"); shift; done
[ $# -gt 0 ] && shift
[ ${#names[@]} -gt 0 ] || names=(oldest colab middle newest-torch newest)
[ $# -gt 0 ] || set -- tests/kernels tests/test_{cli,script}.py -m "not frameworks" --ignore=tests/kernels/{actions/test_chaos,checkpoint/test_checkpoint_chaos,guarding/test_storm}.py

status=0
for name in "${names[@]}"; do
  python=$home/$name/bin/python
  if [ ! -e "$home/$name/ready" ]; then
    read -ra conda <<<"${stacks[$name]%|*}"
    read -ra pip <<<"${stacks[$name]#*|}"
    micromamba create -q -y --override-channels -c conda-forge -p "$home/$name" pip "${conda[@]}"
    "$python" -m pip install -q -e ".[inspect]" pytest pytest-timeout pytest-xdist h5py joblib lmdb requests tqdm "${pip[@]}"
    touch "$home/$name/ready"
  fi
  "$python" -c "import sys, torch, ipykernel, IPython
print('Python', sys.version.split()[0], *(f'{m.__name__} {m.__version__}' for m in (torch, ipykernel, IPython)))"
  "$python" -m pytest -q --numprocesses=2 --dist=loadfile "$@" || status=1
done
exit $status
