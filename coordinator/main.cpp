#include <spdlog/spdlog.h>

#include <csignal>

#include "common/http/protocol.h"
#include "common/net/listener.h"
#include "common/process/clock.h"
#include "common/process/program.h"
#include "coordinator/advertise_verifier.h"
#include "coordinator/api/router.h"
#include "coordinator/runtime_factory.h"

namespace allot::coordinator {
namespace {

// How long a stopping coordinator waits for clients to finish their requests.
constexpr Duration kClientDrainTimeout = std::chrono::seconds(3);

std::shared_ptr<net::TlsContext> load_server_tls(const Options& options) {
  if (options.tls_cert.empty()) return nullptr;
  return net::TlsContext::make_server(options.tls_cert, options.tls_key);
}

std::vector<BudgetDefinition> load_budgets(const Options& options) {
  if (options.budgets_file.empty()) return {};
  return read_budgets_file(options.budgets_file);
}

class CoordinatorServer {
 public:
  // `loop` and `options` must outlive it.
  CoordinatorServer(net::Loop& loop, const Options& options)
      : loop_(loop),
        options_(options),
        definitions_(load_budgets(options)),
        server_tls_(load_server_tls(options)),
        client_tls_(options.ca_file.empty() ? nullptr
                                            : net::TlsContext::make_client(options.ca_file)),
        authorizer_(options.token_files, server_tls_ != nullptr),
        listener_({&loop}, options.listen_address, make_protocol_factory(), {server_tls_}) {
    if (options.etcd.urls.empty()) {
      start_runtime();
      return;
    }
    const net::Url url = net::Url::parse(get_advertised_url(options, listener_.get_address()));
    verifier_.emplace(loop, AdvertiseVerifier::Options{url, client_tls_, options.tls_cert},
                      [this] { start_runtime(); });
  }

  void reload_credentials() {
    authorizer_.reload_tokens();
    if (link_server_) {
      link_server_->revalidate_tokens([&](std::string_view token) {
        return authorizer_.has_permission(token, api::Permission::kLease);
      });
    }
    for (const auto& context :
         {server_tls_, client_tls_, runtime_ ? runtime_->get_store_tls() : nullptr}) {
      try {
        if (context) context->reload();
      } catch (const std::runtime_error& error) {
        spdlog::error("{}; keeping the old certificate", error.what());
      }
    }
    spdlog::info("reloaded tokens and certificates");
  }

  void stop() {
    if (!runtime_) return loop_.stop();
    if (runtime_->is_stopping()) return;
    spdlog::info("stopping");
    runtime_->drain_leases([this] {
      listener_.drain(now() + kClientDrainTimeout, [this] { runtime_->finish_shutdown(); });
    });
  }

 private:
  void start_runtime() {
    const StoreOrigin origin =
        definitions_.empty() ? StoreOrigin::kEmpty : StoreOrigin::kBudgetsFile;
    runtime_ = create_runtime(loop_, options_, listener_.get_address(), origin);
    link_server_.emplace(loop_, *runtime_);
    const bool https_only = server_tls_ || (options_.advertise_url && options_.advertise_url->tls);
    const api::PeerClientPool::Settings peer_settings{
        get_advertised_url(options_, listener_.get_address()), https_only, client_tls_};
    router_.emplace(loop_, *runtime_, *link_server_, authorizer_, peer_settings);
    if (!definitions_.empty())
      runtime_->seed_catalog(
          make_seed_request(std::exchange(definitions_, {}), options_.budgets_file));
    spdlog::info("allot-coordinator {} listens on {}{}, with {} budgets in {} (store {:016x})",
                 get_release_version(), listener_.get_address().to_string(),
                 server_tls_ ? " (TLS)" : "",
                 runtime_->get_core().get_catalog().get_budgets().size(),
                 format_store_name(options_), runtime_->get_identity().id);
  }

  net::ProtocolFactory make_protocol_factory() {
    return http::make_protocol_factory(
        [this](const http::Request& request, http::Exchange& exchange) {
          router_ ? router_->handle_request(request, exchange)
                  : verifier_.value().handle_request(request, exchange);
        },
        api::kMaxBodyBytes,
        [this](const http::Request& head) {
          return router_ ? router_->get_body_limit(head) : api::kMaxBodyBytes;
        });
  }

  net::Loop& loop_;
  const Options& options_;
  // Everything that can fail is initialized before the store, because opening it marks it unclean.
  std::vector<BudgetDefinition> definitions_;
  std::shared_ptr<net::TlsContext> server_tls_;
  std::shared_ptr<net::TlsContext> client_tls_;
  api::Authorizer authorizer_;
  net::Listener listener_;
  // In a cluster, the members below are created only after the verifier succeeds.
  std::optional<AdvertiseVerifier> verifier_;
  std::unique_ptr<CoordinatorRuntime> runtime_;
  std::optional<LinkServer> link_server_;
  std::optional<api::Router> router_;
};

void run_server(const Options& options) {
  net::Loop loop;
  std::optional<CoordinatorServer> server;
  // Registered first, so that a signal during a long startup is queued for the loop.
  for (const int signal : {SIGTERM, SIGINT}) loop.on_signal(signal, [&] { server->stop(); });
  loop.on_signal(SIGHUP, [&] { server->reload_credentials(); });
  server.emplace(loop, options);
  loop.run();
  spdlog::info("stopped");
}

}  // namespace
}  // namespace allot::coordinator

int main(int argc, char** argv) {
  return allot::run_main([&] {
    const auto options = allot::coordinator::parse_options(argc, argv);
    if (options) allot::coordinator::run_server(*options);
    return 0;
  });
}
