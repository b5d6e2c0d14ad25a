#pragma once

#include <cstddef>

#include "common/base/units.h"

namespace allot::net {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;

// Per listener. Further connections are rejected with a protocol error (HTTP: 503).
inline constexpr std::size_t kMaxConnections = 16'384;
// With this many rejections in flight, further connections are closed without a reply.
inline constexpr std::size_t kMaxPendingRejections = 128;

// An input buffer's initial capacity, and its maximum capacity between requests.
inline constexpr std::size_t kInitialInputBytes = 2 * kKiB;
inline constexpr std::size_t kMaxIdleInputBytes = 16 * kKiB;
// A read of several megabytes would block the loop on page faults.
inline constexpr std::size_t kMaxReadBytes = 256 * kKiB;
// A listener's connections that use more than kSmallConnectionBytes share kMaxBufferedBytes. One
// that would exceed it is rejected, or closed if the client is not reading its replies.
inline constexpr std::size_t kSmallConnectionBytes = 32 * kKiB;
inline constexpr std::size_t kMaxBufferedBytes = 128 * kMiB;

// At either limit, a connection stops serving requests.
inline constexpr std::size_t kMaxUnsentBytes = 128 * kKiB;
inline constexpr std::size_t kMaxDeferredReplies = 256;

// HTTP: the request line and headers (431), and a body's chunk lines and trailers (413).
inline constexpr std::size_t kMaxHeadBytes = 64 * kKiB;
inline constexpr std::size_t kMaxChunkFramingBytes = 64 * kKiB;

// WebSocket: exceeding either limit closes the connection.
inline constexpr std::size_t kMaxMessageBytes = 4 * kMiB;
inline constexpr std::size_t kMaxSendQueueBytes = 16 * kMiB;
// WebSocket: for each of connecting, TLS, upgrading, and flushing before a close.
inline constexpr Duration kStepTimeout = std::chrono::seconds(1);

// The delay before accepting again when the process is out of file descriptors.
inline constexpr Duration kAcceptRetryDelay = std::chrono::milliseconds(50);
// During a drain, a connection is closed after it has been idle for this interval.
inline constexpr Duration kDrainCheckInterval = std::chrono::milliseconds(25);

// Each timeout is detected up to two `check_interval`s late.
struct Timeouts {
  // From a request's first byte to the end of its body (HTTP: 408); also a TLS handshake.
  Duration request = std::chrono::seconds(20);
  // Longer than the idle timeouts of proxies, so that they close first and lose no request.
  Duration idle = std::chrono::minutes(10);
  // The maximum time for which a write may be blocked.
  Duration write = std::chrono::seconds(30);
  // The maximum wait for the client to close after the last reply.
  Duration linger = std::chrono::seconds(2);
  Duration check_interval = std::chrono::seconds(1);
};

}  // namespace allot::net
