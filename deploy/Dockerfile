# From the repository's root:
#   docker build --file deploy/Dockerfile --target cpu --tag lossd:cpu .
#   docker build --file deploy/Dockerfile --target cuda --tag lossd:cuda .

# Any Debian or Ubuntu image with Python 3.14 or later and its venv module. CUDA's libraries come as wheels.
ARG BASE=python:3.15-slim


FROM ${BASE} AS installed
ENV PATH=/opt/lossd/bin:$PATH PIP_NO_CACHE_DIR=1 XDG_CACHE_HOME=/opt/kernels
WORKDIR /source
COPY . .
RUN python3 -m venv /opt/lossd && pip install .


FROM installed AS cpu-build
RUN deploy/image/compile-cpu-kernels


FROM installed AS cuda-build
# Or cuda12, for a driver that is older than CUDA 13.
ARG CUDA=cuda13
ARG ARCHITECTURES="80 86 89 90 100 120"
RUN pip install ".[$CUDA]"
RUN python deploy/image/compile_cuda_kernels.py $ARCHITECTURES


FROM ${BASE} AS runtime
# Both IPv4 and IPv6. The server refuses these until it is given TLS and a way to know its callers, or LOSSD_INSECURE.
ENV LOSSD_LISTEN=[::]:50051 LOSSD_METRICS=[::]:9464 LOSSD_LOG_FORMAT=json LOSSD_STATE_DIR=/var/lib/lossd/state
ENV PATH=/opt/lossd/bin:$PATH XDG_CACHE_HOME=/tmp/cache CUPY_CACHE_DIR=/tmp/cache/cupy
# GKE mounts the GPU's driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN useradd --uid 10001 --user-group --home-dir /var/lib/lossd lossd \
    && install --directory --owner lossd --group lossd --mode 700 /var/lib/lossd
COPY deploy/image/entrypoint deploy/image/healthcheck /usr/local/bin/
USER 10001:10001
EXPOSE 50051 9464
HEALTHCHECK --interval=10s --timeout=5s --start-period=3m CMD ["healthcheck"]
ENTRYPOINT ["entrypoint"]
CMD ["serve"]


FROM runtime AS cuda
ENV LOSSD_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=cuda-build /opt /opt


FROM runtime AS cpu
ENV LOSSD_DEVICE=cpu
COPY --from=cpu-build /opt /opt
