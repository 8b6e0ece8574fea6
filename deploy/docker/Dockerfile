# From the repository's root:
#
#   docker build -f deploy/docker/Dockerfile --target cpu -t cistern:cpu .
#   docker build -f deploy/docker/Dockerfile --target cuda -t cistern:cuda .
# It needs BuildKit: where that is off, as in Debian's Docker, set DOCKER_BUILDKIT=1.
#
# `./run test package` reads this file and takes its steps in bare Debian roots, so keep to the
# instructions that tests/package/dockerfile.py knows.

FROM debian:12-slim AS build
WORKDIR /src
COPY . /src
RUN --mount=type=cache,target=/root/.cache/ccache scripts/package.sh

# NVIDIA's wheels have the compiler and the libraries that the worker needs, and little else.
FROM debian:12-slim AS toolkit
RUN apt-get update && apt-get install --yes --no-install-recommends python3-pip \
 && pip install --no-cache-dir --target /wheels \
      'cuda-toolkit[cccl,crt,cublas,cudart,nvcc,nvrtc,nvvm]==13.0.2' nvidia-nccl-cu13==2.28.9 \
 && cp --archive --link /wheels/nvidia/cu13 /usr/local/cuda \
 && cp --archive --link /wheels/nvidia/nccl/. /usr/local/cuda \
 && cd /usr/local/cuda && ln --symbolic lib lib64 \
 && for library in lib/*.so.13; do ln --symbolic "${library#lib/}" "${library%.13}"; done

FROM build AS build-cuda
COPY --from=toolkit /usr/local/cuda /usr/local/cuda
RUN --mount=type=cache,target=/root/.cache/ccache cmake -B build && ./run build \
 && cmake --install build --component cuda --strip --prefix /staged

FROM debian:12-slim AS runtime
RUN --mount=type=bind,from=build,source=/src/build/packages,target=/mnt \
    apt-get update && apt-get install --yes --no-install-recommends /mnt/cistern_*.deb \
 && apt-get clean && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 65532 --home-dir /cache --no-create-home cistern \
 && install --directory --owner cistern --group cistern /cache
# Only /cache and /tmp are written to, so the root can be read-only.
ENV HF_HOME=/cache
USER 65532:65532
EXPOSE 8000 50051
ENTRYPOINT ["cistern"]
CMD ["serve", "--host", "0.0.0.0"]

FROM runtime AS cuda
COPY --from=toolkit /usr/local/cuda/lib/libcudart.so.13 /usr/local/cuda/lib/libcublasLt.so.13 \
     /usr/local/cuda/lib/libnvrtc.so.13 /usr/local/cuda/lib/libnvrtc-builtins.so.13.0 \
     /usr/local/cuda/lib/libnccl.so.2 /usr/local/cuda/lib/
COPY --from=build-cuda /staged/bin/cistern-worker-cuda /usr/bin/
# Some device plugins put the driver's libraries in the first folder. cuBLASLt opens libnvrtc by name.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/cuda/lib

FROM runtime AS cpu
