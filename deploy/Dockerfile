# An image for a head or a worker. From the root of a checkout:
#   docker build -f deploy/Dockerfile -t skate .
# Drivers outside the image need the same minor version of Python.
ARG PYTHON=3.11
FROM python:${PYTHON}-slim

# openssl makes each node's TLS certificate. tini reaps what users' tasks leave behind.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssl tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 skate

ARG EXTRAS=default
COPY pyproject.toml README.md /opt/skate/
COPY src /opt/skate/src
RUN pip install --no-cache-dir "/opt/skate[${EXTRAS}]"

USER 1000
WORKDIR /home/skate
ENTRYPOINT ["tini", "--"]
CMD ["skate", "--help"]
