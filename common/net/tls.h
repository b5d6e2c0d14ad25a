#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>

struct ssl_ctx_st;

namespace allot::net {

// Certificates and settings for TLS 1.2 and later. Thread-safe.
// Loading throws std::runtime_error with the file name and the error.
class TlsContext {
 public:
  using NativeHandle = std::shared_ptr<ssl_ctx_st>;

  // From PEM files: a certificate chain, and its key with no passphrase.
  static std::shared_ptr<TlsContext> make_server(const std::string& cert_file,
                                                 const std::string& key_file);
  // Trusts only `ca_file`, or the system's CAs if it is empty. Presents `cert_file` as the client
  // certificate, if it is not empty.
  static std::shared_ptr<TlsContext> make_client(const std::string& ca_file,
                                                 const std::string& cert_file = {},
                                                 const std::string& key_file = {});

  explicit TlsContext(std::function<NativeHandle()> load)
      : load_(std::move(load)), native_(load_()) {}

  // Reloads the files for later connections. If it throws, the context is unchanged.
  void reload();

  [[nodiscard]] NativeHandle get_native_handle() const;

 private:
  std::function<NativeHandle()> load_;
  mutable std::mutex mutex_;
  NativeHandle native_;
};

}  // namespace allot::net
