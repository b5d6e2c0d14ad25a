#pragma once

#include <atomic>
#include <chrono>
#include <list>
#include <mutex>
#include <string>
#include <thread>

#include "common/net/unique_fd.h"

namespace allot::test {

// Forwards TCP connections to `target_port` on loopback, once every `poll_interval`. While blocked
// it delays all bytes without closing connections, like a network partition. Thread-safe.
class TcpProxy {
 public:
  explicit TcpProxy(int target_port,
                    std::chrono::microseconds poll_interval = std::chrono::milliseconds(1));

  [[nodiscard]] std::string get_url() const { return "http://127.0.0.1:" + std::to_string(port_); }
  [[nodiscard]] int get_port() const { return port_; }
  void block_traffic() { blocked_ = true; }
  // Blocks only the connections whose initial bytes contain `pattern`.
  void block_matching_traffic(std::string pattern);
  void unblock_traffic();

 private:
  struct SocketPair {
    net::UniqueFd client;
    net::UniqueFd upstream;
    std::string initial_bytes;  // From `client`.
  };

  void forward_traffic();
  void accept_connection();

  int target_port_;
  int port_;
  net::UniqueFd listener_;
  std::list<SocketPair> socket_pairs_;
  std::atomic<bool> blocked_ = false;
  std::mutex mutex_;
  std::string block_pattern_;
  std::jthread thread_;
};

}  // namespace allot::test
