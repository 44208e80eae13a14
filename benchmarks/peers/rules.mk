# `make bench BENCH='--workloads tiny --repeats 5'`; BENCH=--help lists the flags. Linux only.
# Install tcmalloc first (Debian: libtcmalloc-minimal4), or the peers are not at their best.
PEER_VENVS ?= .
PEERS ?= reverb cpprb torchrl sb3 embodied
# Reverb needs Python 3.11.
PEER_PYTHON ?= $(PYTHON)
BENCH ?=
# Commits of this project to measure as peers too, as in `make bench COMMITS=628cb53`.
COMMITS ?=

.PHONY: bench

# Reverb listens on every interface, so the run gets a network of its own, with loopback only.
bench: $(VENV)/atari.installed $(VENV)/examples.installed $(PEERS:%=$(PEER_VENVS)/.venv-%/peer.installed) \
		$(COMMITS:%=$(PEER_VENVS)/.venv-at-%/commit.installed)
	unshare --map-root-user --net $(BIN)/python -m benchmarks.peers --venvs $(PEER_VENVS) \
		--commits $(COMMITS) $(BENCH)

$(PEER_VENVS)/.venv-at-%/commit.installed:
	$(PYTHON) -m venv $(@D)
	git archive --prefix apex-replay/ --output $(abspath $(@D))/source.tar.gz $*
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt \
		$(@D)/source.tar.gz
	@touch $@

# The source archive of `embodied` lacks files that its setup.py and its import need. Empty ones do.
$(PEER_VENVS)/.venv-embodied/peer.installed: benchmarks/peers/requirements/embodied.txt
	$(PEER_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	$(@D)/bin/unearth embodied==1.2.0 --download $(@D) > /dev/null
	tar --extract --directory $(@D) --file $(@D)/embodied-1.2.0.tar.gz
	cd $(@D)/embodied-1.2.0/embodied && mkdir -p envs agents/dreamerv3 \
		&& touch envs/__init__.py requirements.txt agents/dreamerv3/requirements.txt
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check $(abspath $(@D))/embodied-1.2.0
	@touch $@

$(PEER_VENVS)/.venv-%/peer.installed: benchmarks/peers/requirements/%.txt
	$(PEER_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@
