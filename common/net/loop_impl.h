#pragma once

// Private to this directory, because it includes Asio.

#include <boost/asio/io_context.hpp>
#include <utility>

#include "common/net/loop.h"

namespace allot::net {

namespace asio = boost::asio;
using ErrorCode = boost::system::error_code;
// A concrete executor type avoids the per-operation cost of Asio's polymorphic executor.
using Executor = asio::io_context::executor_type;

struct Loop::Impl {
  struct Context : asio::io_context {
    using io_context::io_context;
    using io_context::shutdown;
  };

  Context context{1};
};

inline Executor get_loop_executor(Loop& loop) { return loop.get_impl().context.get_executor(); }

}  // namespace allot::net
