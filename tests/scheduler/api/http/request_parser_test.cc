#include "scheduler/api/http/request_parser.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

namespace cistern {
namespace {

constexpr uint64_t kMaxBodyBytes = 16;

struct Parsed {
  RequestHead head;
  std::string body;
  std::string rest;
  int status = 0;  // Of the error. 200 if the request is whole, and 0 if it is not.
};

Parsed ParseInSteps(std::string_view text, size_t step) {
  RequestParser parser(kMaxBodyBytes);
  Parsed parsed;
  for (size_t offset = 0; offset < text.size() && parsed.status == 0; offset += step) {
    parsed.rest += text.substr(offset, step);
    std::string_view input = parsed.rest;
    std::optional<HttpError> error;
    if (!parser.head_done()) error = parser.Parse(input, nullptr);
    if (!error && parser.head_done()) error = parser.Parse(input, &parsed.body);
    parsed.rest = std::string(input);
    parsed.status = error ? error->status : parser.done() ? 200 : 0;
  }
  parsed.head = parser.head();
  return parsed;
}

Parsed Parse(std::string_view text) { return ParseInSteps(text, text.size()); }

TEST(RequestParser, GivesTheSameRequestHoweverItsBytesAreCut) {
  const std::string_view text =
      "POST http://host:1/generate?a=/b HTTP/1.1\r\nx-request-ID: one\r\nExpect: 100-Continue\r\n"
      "Transfer-Encoding: chunked\r\n\r\n"
      "3;x=y\r\nabc\r\nA\r\n0123456789\r\n0\r\nX-Request-Id: two\r\n\r\n";
  for (size_t step = 1; step <= text.size(); ++step) {
    const Parsed parsed = ParseInSteps(text, step);
    ASSERT_EQ(parsed.status, 200) << step;
    EXPECT_EQ(parsed.head.method, "POST");
    EXPECT_EQ(parsed.head.path, "/generate");
    EXPECT_EQ(parsed.head.request_id, "one");
    EXPECT_TRUE(parsed.head.expects_continue && parsed.head.chunked && parsed.head.keep_alive);
    EXPECT_EQ(parsed.body, "abc0123456789");
  }
}

TEST(RequestParser, LeavesTheNextRequestAlone) {
  const Parsed parsed = Parse("POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}GET /");
  EXPECT_EQ(parsed.body, "{}");
  EXPECT_EQ(parsed.rest, "GET /");
}

TEST(RequestParser, KeepAliveFollowsTheVersionUnlessAHeaderSaysOtherwise) {
  EXPECT_TRUE(Parse("GET / HTTP/1.1\r\n\r\n").head.keep_alive);
  EXPECT_FALSE(Parse("GET / HTTP/1.1\r\nConnection: close\r\n\r\n").head.keep_alive);
  EXPECT_FALSE(Parse("GET / HTTP/1.0\r\n\r\n").head.keep_alive);
  EXPECT_TRUE(Parse("GET / HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n").head.keep_alive);
}

TEST(RequestParser, NoticesEitherKindOfCompression) {
  EXPECT_FALSE(Parse("POST / HTTP/1.1\r\nContent-Encoding: identity\r\n\r\n").head.encoded);
  EXPECT_TRUE(Parse("POST / HTTP/1.1\r\nContent-Encoding: br\r\n\r\n").head.encoded);
  EXPECT_TRUE(Parse("POST / HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n\r\n").head.encoded);
}

TEST(RequestParser, RefusesABodyWhoseLengthIsAmbiguous) {
  for (const std::string headers : {"Content-Length: 1\r\nContent-Length: 2", "Content-Length: -1",
                                    "Content-Length: 1\r\nTransfer-Encoding: chunked",
                                    "Transfer-Encoding: chunked\r\nContent-Length: 1"}) {
    EXPECT_EQ(Parse("POST / HTTP/1.1\r\n" + headers + "\r\n\r\n").status, 400) << headers;
  }
}

TEST(RequestParser, RefusesChunksBeforeTheyPassTheLimit) {
  const std::string start =
      "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n8\r\n12345678\r\n";
  EXPECT_EQ(Parse(start + "8\r\n12345678\r\n0\r\n\r\n").status, 200);
  EXPECT_EQ(Parse(start + "9\r\n").status, 413);
  EXPECT_EQ(Parse(start + "ffffffffffffffff\r\n").status, 413);
  EXPECT_EQ(Parse(start + "1;" + std::string(kMaxFieldBytes, 'x')).status, 431);
}

// A proxy in front might read any of these as a header that frames the body.
TEST(RequestParser, NoFramingHeaderHidesInALineThatIsDropped) {
  const std::string filler(2 * kMaxFieldBytes, 'a');
  for (const std::string& headers : std::vector<std::string>{
           "Content-Length : 2", "A: b\nContent-Length: 2", "A: b\rContent-Length: 2",
           "A: " + filler + "\nContent-Length: 2", "Content-Length: 1\r\n 2", "Content-Length"}) {
    EXPECT_EQ(Parse("POST / HTTP/1.1\r\n" + headers + "\r\n\r\n{}").status, 400) << headers;
  }
  EXPECT_EQ(Parse("POST / HTTP/1.1\r\nTransfer-Encoding: " + filler + ", chunked\r\n\r\n").status,
            431);
}

TEST(RequestParser, HeadersAroundALongOneAreKept) {
  const std::string text =
      "\r\nPOST / HTTP/1.1\r\nContent-Length: 2\r\nCookie: " + std::string(9000, 'c') +
      "\r\n\tfolded\r\nOrigin:  null \r\n\r\n{}";
  for (const size_t step : {1, 7, 2048, 100000}) {
    const Parsed parsed = ParseInSteps(text, step);
    EXPECT_EQ(parsed.status, 200) << step;
    EXPECT_EQ(parsed.head.sender.origin, "null");
    EXPECT_EQ(parsed.body, "{}");
  }
}

TEST(RequestParser, TheHeadIsBoundedHoweverItIsDivided) {
  const auto one_header = [](size_t size) {
    const std::string start = "GET / HTTP/1.1\r\nA: ";
    return start + std::string(size - start.size() - 4, 'a') + "\r\n\r\n";
  };
  std::string many_headers = "GET / HTTP/1.1\r\n";
  while (many_headers.size() < 2 * kMaxHeadBytes) many_headers += "A: b\r\n";
  for (const size_t step : {1, 7, 2048, 100000}) {
    EXPECT_EQ(ParseInSteps(one_header(kMaxHeadBytes), step).status, 200) << step;
    EXPECT_EQ(ParseInSteps(one_header(kMaxHeadBytes + 1), step).status, 431) << step;
    EXPECT_EQ(ParseInSteps(many_headers, step).status, 431) << step;
    EXPECT_EQ(ParseInSteps("GET /" + std::string(kMaxRequestLineBytes, 'a'), step).status, 431);
  }
}

}  // namespace
}  // namespace cistern
