# Build from the repository's root:  docker build -f docker/Dockerfile -t apex-replay .

# Any image with apt and Python 3.11 or later, with its venv module and C headers.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
# pip stays in an environment of its own, which the final image leaves behind.
RUN python3 -m venv /opt/pip && python3 -m venv --without-pip /opt/apex-replay
ARG PIP_INDEX_URL
COPY . /src
RUN /opt/pip/bin/pip --python /opt/apex-replay/bin/python install --no-cache-dir \
    --constraint /src/constraints.txt '/src[demo]'
# The install succeeds even if the C kernels do not compile.
RUN APEX_REPLAY_KERNELS=c /opt/apex-replay/bin/python -c \
    'import apex_replay._recording.kernels, apex_replay_server.table.kernels'
# Files keep the checkout's modes, which under a strict umask would shut out the image's user.
RUN cp /src/docker/healthcheck.py /opt/apex-replay/ && chmod -R a+rX /opt/apex-replay

FROM ${BASE_IMAGE}
COPY --from=build /opt/apex-replay /opt/apex-replay
# A new volume takes this owner. Group 0 is for a platform that assigns the user.
RUN install --directory --owner=10001 --group=0 --mode=775 /data
VOLUME /data
# The IMAGE_ variables are only defaults, which a config file overrides too. With this host, the
# service starts only with a token, client certificates or --no-auth.
ENV PATH=/opt/apex-replay/bin:$PATH \
    APEX_REPLAY_IMAGE_DATA_DIR=/data \
    APEX_REPLAY_IMAGE_HOST=0.0.0.0 \
    APEX_REPLAY_KERNELS=c
# Numeric, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
EXPOSE 50051
HEALTHCHECK --interval=10s --timeout=10s --start-period=60s --retries=3 \
    CMD ["python", "-I", "/opt/apex-replay/healthcheck.py"]
ENTRYPOINT ["apex-replay"]
CMD ["serve"]
