#include "common/net/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <stdexcept>
#include <system_error>

namespace allot::net {
namespace {

std::string take_error() {
  const auto error = ERR_get_error();
  ERR_clear_error();
  if (ERR_SYSTEM_ERROR(error)) return std::generic_category().message(ERR_GET_REASON(error));
  const char* reason = ERR_reason_error_string(error);
  return reason != nullptr ? reason : "unknown error";
}

void require_success(bool succeeded, const std::string& subject) {
  if (!succeeded) throw std::runtime_error("cannot use " + subject + ": " + take_error());
}

TlsContext::NativeHandle make_context(const SSL_METHOD* method) {
  ERR_clear_error();
  TlsContext::NativeHandle context(SSL_CTX_new(method), SSL_CTX_free);
  require_success(context != nullptr, "TLS");
  SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION);
  SSL_CTX_set_options(context.get(), SSL_OP_NO_RENEGOTIATION);
  // Otherwise an encrypted key would block the server on a passphrase prompt.
  SSL_CTX_set_default_passwd_cb(context.get(), [](char*, int, int, void*) { return -1; });
  return context;
}

void use_certificate(const TlsContext::NativeHandle& context, const std::string& cert_file,
                     const std::string& key_file) {
  require_success(SSL_CTX_use_certificate_chain_file(context.get(), cert_file.c_str()) == 1,
                  "the certificate in " + cert_file);
  require_success(
      SSL_CTX_use_PrivateKey_file(context.get(), key_file.c_str(), SSL_FILETYPE_PEM) == 1 &&
          SSL_CTX_check_private_key(context.get()) == 1,
      "the key in " + key_file);
}

}  // namespace

std::shared_ptr<TlsContext> TlsContext::make_server(const std::string& cert_file,
                                                    const std::string& key_file) {
  return std::make_shared<TlsContext>([cert_file, key_file] {
    NativeHandle context = make_context(TLS_server_method());
    use_certificate(context, cert_file, key_file);
    return context;
  });
}

std::shared_ptr<TlsContext> TlsContext::make_client(const std::string& ca_file,
                                                    const std::string& cert_file,
                                                    const std::string& key_file) {
  return std::make_shared<TlsContext>([ca_file, cert_file, key_file] {
    NativeHandle context = make_context(TLS_client_method());
    if (!cert_file.empty() || !key_file.empty()) use_certificate(context, cert_file, key_file);
    SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER, nullptr);
    if (ca_file.empty()) {
      require_success(SSL_CTX_set_default_verify_paths(context.get()) == 1,
                      "the system's CA certificates");
    } else {
      require_success(SSL_CTX_load_verify_file(context.get(), ca_file.c_str()) == 1,
                      "the CA certificates in " + ca_file);
    }
    return context;
  });
}

void TlsContext::reload() {
  NativeHandle loaded = load_();
  const std::lock_guard lock(mutex_);
  native_ = std::move(loaded);
}

TlsContext::NativeHandle TlsContext::get_native_handle() const {
  const std::lock_guard lock(mutex_);
  return native_;
}

}  // namespace allot::net
