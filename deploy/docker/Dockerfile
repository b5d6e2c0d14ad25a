# From the repository's root: docker build -f deploy/docker/Dockerfile -t allot .
FROM debian:12-slim AS build
WORKDIR /src
COPY deploy/setup.sh deploy/
RUN deploy/setup.sh --programs-only --no-build --with dpkg-dev --with file
# The toolchain comes after the packages, because its download needs ca-certificates.
COPY --from=mambaorg/micromamba:2 /bin/micromamba /usr/local/bin/
COPY deploy/toolchain.sh deploy/
RUN deploy/toolchain.sh /opt/toolchain
ENV PATH=/opt/toolchain/bin:$PATH
COPY . .
RUN deploy/setup.sh --programs-only && cpack --config build/CPackConfig.cmake

FROM debian:12-slim
COPY --from=build /src/build/allot_*.deb /tmp/
# curl is for health checks.
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates curl /tmp/allot_*.deb \
 && rm -rf /var/lib/apt/lists/* /tmp/allot_*.deb \
 && install -d -o 10001 -g 10001 /data
# A numeric id, so that Kubernetes can verify that it is not root.
USER 10001:10001
# With --etcd, a coordinator needs no volume, and fails to start unless /data is empty.
ENV ALLOT_DATA=/data
EXPOSE 7400 7401
CMD ["allot-coordinator"]
