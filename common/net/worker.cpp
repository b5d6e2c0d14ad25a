#include "common/net/worker.h"

#include "common/process/log.h"

namespace allot::net {

Worker::Worker() : thread_([this] { run(); }) {}

Worker::~Worker() {
  loop_.post([this] { loop_.stop(); });
  thread_.join();
}

void Worker::run() {
  while (true) {
    try {
      loop_.run();
      return;
    } catch (const std::exception& error) {
      get_logger().error("a background job failed: {}", error.what());
    }
  }
}

}  // namespace allot::net
