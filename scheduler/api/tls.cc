#include "scheduler/api/tls.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <vector>

#include "common/os/file.h"

namespace cistern {
namespace {

using Bio = std::unique_ptr<BIO, decltype(&BIO_free)>;
using Certificate = std::unique_ptr<X509, decltype(&X509_free)>;
using Key = std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)>;

Bio Reading(const std::string& pem) { return {BIO_new_mem_buf(pem.c_str(), -1), BIO_free}; }

// OpenSSL would otherwise ask on the terminal.
int NoPassword(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

absl::Status Refused() {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  return Invalid("cannot be used: {}", reason != nullptr ? reason : "OpenSSL refuses it");
}

absl::StatusOr<std::vector<Certificate>> ParseCertificates(const std::string& pem) {
  const Bio input = Reading(pem);
  std::vector<Certificate> certificates;
  while (X509* next = PEM_read_bio_X509(input.get(), nullptr, NoPassword, nullptr)) {
    certificates.emplace_back(next, X509_free);
  }
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) {
    return Invalid("has a damaged certificate");
  }
  if (certificates.empty()) return Invalid("has no certificate in PEM");
  return certificates;
}

absl::Status UseCertificate(const std::string& pem, SSL_CTX* context) {
  ASSIGN_OR_RETURN(const std::vector<Certificate> chain, ParseCertificates(pem));
  if (X509_cmp_current_time(X509_get0_notAfter(chain.front().get())) < 0) {
    return Invalid("the certificate has expired");
  }
  if (SSL_CTX_use_certificate(context, chain.front().get()) != 1) return Refused();
  for (size_t index = 1; index < chain.size(); ++index) {
    if (SSL_CTX_add1_chain_cert(context, chain[index].get()) != 1) return Refused();
  }
  return absl::OkStatus();
}

absl::Status UseKey(const std::string& pem, SSL_CTX* context) {
  const Key key(PEM_read_bio_PrivateKey(Reading(pem).get(), nullptr, NoPassword, nullptr),
                EVP_PKEY_free);
  if (!key) {
    return absl::InvalidArgumentError(pem.find("ENCRYPTED") != std::string::npos
                                          ? "the key is encrypted: give it without a passphrase"
                                          : "has no private key in PEM");
  }
  if (SSL_CTX_use_PrivateKey(context, key.get()) != 1 || SSL_CTX_check_private_key(context) != 1) {
    return Invalid("is not the key of the first certificate in --tls-cert");
  }
  return absl::OkStatus();
}

absl::Status Trust(const std::string& pem, SSL_CTX* context) {
  ASSIGN_OR_RETURN(const std::vector<Certificate> authorities, ParseCertificates(pem));
  for (const Certificate& authority : authorities) {
    if (X509_STORE_add_cert(SSL_CTX_get_cert_store(context), authority.get()) != 1) {
      return Refused();
    }
  }
  return absl::OkStatus();
}

// Returns the file's contents, once `use` has taken them.
absl::StatusOr<std::string> Load(const std::string& path,
                                 absl::Status (*use)(const std::string&, SSL_CTX*),
                                 SSL_CTX* context) {
  if (path.empty()) return "";
  ASSIGN_OR_RETURN(std::string pem, ReadTextFile(path));
  const absl::Status used = use(pem, context);
  ERR_clear_error();
  RETURN_IF_ERROR(WithContext(used, path));
  return pem;
}

}  // namespace

absl::StatusOr<TlsIdentity> LoadTls(const TlsFiles& paths) {
  TlsIdentity identity;
  if (paths.certificate.empty() && paths.peer_ca.empty()) return identity;
  identity.context.reset(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX* const context = identity.context.get();
  if (context == nullptr) return WithContext(Refused(), "TLS");
  ASSIGN_OR_RETURN(identity.pem.certificate, Load(paths.certificate, UseCertificate, context));
  ASSIGN_OR_RETURN(identity.pem.key, Load(paths.key, UseKey, context));
  ASSIGN_OR_RETURN(identity.pem.peer_ca, Load(paths.peer_ca, Trust, context));
  return identity;
}

}  // namespace cistern
