"""Settings, all from the environment. docs/configuration.md lists the variables."""

import os
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlsplit

from django.core.exceptions import ImproperlyConfigured

from mcpplatform import environment as env
from mcpplatform import redis_url

MIB = 1024 * 1024

MCP_DATA_DIR = Path(env.text("MCP_DATA_DIR", ".mcpplatform")).expanduser().resolve()
MCP_TOOLS = env.items("MCP_TOOLS", f",{os.pathsep}")
MCP_BUILT_IN_TOOLSET = "mcpplatform.apps.platform_tools.toolset"
MCP_APPS = env.apps("MCP_APPS")
MCP_PUBLIC_URL = env.public_url("MCP_PUBLIC_URL")
MCP_PUBLIC_PATH = urlsplit(MCP_PUBLIC_URL).path
MCP_TRUSTED_PROXIES = env.networks("MCP_TRUSTED_PROXIES")
# Longer than a proxy's own, so that the proxy is the one to close an idle connection.
MCP_KEEP_ALIVE = env.duration("MCP_KEEP_ALIVE_SECONDS", 75)
MCP_SSE_KEEP_ALIVE = env.duration("MCP_SSE_KEEP_ALIVE_SECONDS", 15)
# For links, where there is no public address. `serve` sets it.
MCP_LISTEN_URL = env.public_url("MCP_LISTEN_URL") or "http://127.0.0.1:8000"
MCP_EMAIL_URL = env.url("MCP_EMAIL_URL", "smtp+tls", "smtps", "smtp")
MCP_EMAIL_FROM = env.text(
    "MCP_EMAIL_FROM", f"mcpplatform@{urlsplit(MCP_PUBLIC_URL).hostname or 'localhost'}"
)
MCP_ANONYMOUS = env.text("MCP_ANONYMOUS")
MCP_SERVER_INFO = {"name": "mcpplatform", "version": version("mcpplatform")}

MCP_MAX_BODY_BYTES = env.count("MCP_MAX_BODY_BYTES", 4 * MIB)
MCP_REQUEST_MEMORY_BYTES = env.count(
    "MCP_REQUEST_MEMORY_BYTES", max(512 * MIB, 32 * MCP_MAX_BODY_BYTES)
)
MCP_MAX_WORKSPACE_BYTES = env.count("MCP_MAX_WORKSPACE_BYTES", MIB)
MCP_PAGE_SIZE = env.count("MCP_PAGE_SIZE", 1000)
MCP_CPU_AFFINITY = env.choice("MCP_CPU_AFFINITY", "on", "off") == "on"
MCP_THREADS = env.count("MCP_THREADS", 32)
MCP_CONNECTIONS = env.count("MCP_CONNECTIONS", 20)
MCP_MAX_CONNECTIONS = env.count("MCP_MAX_CONNECTIONS", 1) if env.text("MCP_MAX_CONNECTIONS") else 0
MCP_REQUESTS_A_MINUTE = env.count("MCP_REQUESTS_A_MINUTE", 1_500_000)
MCP_MAX_REQUESTS = env.count("MCP_MAX_REQUESTS", 4000)
MCP_MAX_CALLS_A_TOOLSET = env.count("MCP_MAX_CALLS_A_TOOLSET", 1000)
MCP_MAX_RUNS_A_CALLER = env.count("MCP_MAX_RUNS_A_CALLER", 50_000)
MCP_MAX_WORKSPACES_A_CALLER = env.count("MCP_MAX_WORKSPACES_A_CALLER", 10_000)
MCP_MAX_STREAMS_A_CALLER = env.count("MCP_MAX_STREAMS_A_CALLER", 20_000)
MCP_MAX_CHILDREN = env.count("MCP_MAX_CHILDREN", 32)
MCP_CHILD_IDLE = env.duration("MCP_CHILD_IDLE_SECONDS", 900)
MCP_METRICS_TOKEN = env.text("MCP_METRICS_TOKEN")
MCP_HOLD = env.duration("MCP_HOLD_SECONDS", 25)
MCP_DRAIN = env.duration("MCP_DRAIN_SECONDS", 60)
# An operator who has set the drain has a supervisor that counts on it.
MCP_LONGEST_DRAIN = env.duration("MCP_DRAIN_SECONDS", 3600)
MCP_READ_TIMEOUT = env.duration("MCP_READ_SECONDS", 120)
MCP_RETENTION = env.duration("MCP_RETENTION_DAYS", 30, "days")
MCP_CALL_RETENTION = env.duration("MCP_CALL_RETENTION_DAYS", 90, "days")
MCP_TRAFFIC_RETENTION = env.duration("MCP_TRAFFIC_DAYS", 400, "days")

MCP_OAUTH_SERVER = env.choice("MCP_OAUTH_SERVER", "on", "off") == "on"
MCP_OAUTH_DOCUMENTS = env.choice("MCP_OAUTH_DOCUMENTS", "on", "off") == "on"
MCP_OAUTH_SCOPE = " ".join(env.items("MCP_OAUTH_SCOPE", ', "')) or "mcp"
MCP_OAUTH_TRUSTED_HOSTS = [host.lower() for host in env.items("MCP_OAUTH_TRUSTED_HOSTS")]
MCP_TOKEN_LIFETIME = env.duration("MCP_TOKEN_SECONDS", 900)
MCP_ISSUERS = env.text("MCP_ISSUERS")
MCP_VOUCH_PERIOD = env.duration("MCP_VOUCH_DAYS", 30, "days")

MCP_LLM_URL = env.url("MCP_LLM_URL", "https", "http")
MCP_LLM_KEY = env.text("MCP_LLM_KEY").removeprefix("Bearer ")
if not (MCP_LLM_KEY.isascii() and MCP_LLM_KEY.isprintable()):
    raise ImproperlyConfigured("MCP_LLM_KEY must be one line of ASCII text.")
MCP_LLM_MODEL = env.text("MCP_LLM_MODEL")
MCP_LLM_TIMEOUT = env.duration("MCP_LLM_SECONDS", 120)

REDIS_URL = env.text("REDIS_URL")
REDIS = redis_url.parse(REDIS_URL)
DATABASES = {"default": env.database(MCP_DATA_DIR)}
if REDIS_URL and "postgresql" not in DATABASES["default"]["ENGINE"]:
    raise ImproperlyConfigured("With REDIS_URL set, DATABASE_URL must name a PostgreSQL database.")
_in_process = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}
_in_redis = {
    "BACKEND": "django_redis.cache.RedisCache",
    "LOCATION": "resources",  # Only the name of its pool.
    "KEY_PREFIX": "mcpplatform",
    "OPTIONS": {
        # With pickle, whoever could write to Redis could run code here.
        "SERIALIZER": "django_redis.serializers.json.JSONSerializer",
        "CONNECTION_FACTORY": "mcpplatform.apps.events.redis_pools.CacheConnections",
    },
}
CACHES = {
    "default": _in_process,
    "resources": _in_redis if REDIS_URL else {**_in_process, "LOCATION": "resources"},
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

DEBUG = False
SECRET_KEY = env.secret_key(MCP_DATA_DIR, cluster=bool(REDIS_URL))
SECRET_KEY_FALLBACKS = env.items("MCP_OLD_SECRET_KEYS")

_public = urlsplit(MCP_PUBLIC_URL)
_public_hosts = [_public.hostname] if _public.hostname else []
CSRF_TRUSTED_ORIGINS = [env.origin(MCP_PUBLIC_URL)] if MCP_PUBLIC_URL else []
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]", *_public_hosts, *env.hosts("MCP_ALLOWED_HOSTS")]
MCP_ALLOWED_ORIGINS = CSRF_TRUSTED_ORIGINS + env.origins("MCP_ALLOWED_ORIGINS")
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = SECURE_SSL_REDIRECT = _public.scheme == "https"
FORCE_SCRIPT_NAME = MCP_PUBLIC_PATH or None
SESSION_COOKIE_PATH = CSRF_COOKIE_PATH = f"{MCP_PUBLIC_PATH}/"
if SECURE_SSL_REDIRECT:
    SECURE_SSL_HOST = _public.netloc
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    SECURE_HSTS_SECONDS = 365 * 24 * 3600
# HSTS for subdomains, and preloading, bind other sites too. That is for their owner to choose.
SILENCED_SYSTEM_CHECKS = ["security.W005", "security.W021"]
if not SECURE_SSL_REDIRECT:  # These name settings that no operator sets. mcp.W009 names the cause.
    SILENCED_SYSTEM_CHECKS += ["security.W004", "security.W008", "security.W012", "security.W016"]

INSTALLED_APPS = [
    "mcpplatform.management.SiteConfig",
    # Neither replaces the default site or looks for admin.py: the console lists its own sections.
    "unfold.apps.BasicAppConfig",
    "django.contrib.admin.apps.SimpleAdminConfig",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "drf_spectacular_sidecar",  # Only its files, for the API's reference.
    "mcpplatform.apps.database",
    "mcpplatform.apps.access",
    "oauth2_provider",
    "mcpplatform.apps.access.tokens",
    "mcpplatform.apps.catalog",
    "mcpplatform.apps.traffic",
    "mcpplatform.apps.limits",
    "mcpplatform.apps.runs",
    "mcpplatform.apps.approvals",
    "mcpplatform.apps.workspaces",
    "mcpplatform.apps.upstreams",
    "mcpplatform.apps.runners",
    "mcpplatform.apps.monitoring",
    "mcpplatform.apps.endpoint.legacy",
    "mcpplatform.apps.console",
    *MCP_APPS,
]
MIDDLEWARE = [
    "mcpplatform.apps.console.middleware.MaskEventAddresses",
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "mcpplatform.apps.console.middleware.DatabaseOutage",
    "mcpplatform.apps.console.middleware.Forms",
]
ROOT_URLCONF = "mcpplatform.urls"
STATIC_URL = f"{MCP_PUBLIC_PATH}/static/"
USE_TZ = True
TIME_ZONE = "UTC"

# A wheel carries the templates inside the package; a checkout has them beside it.
_package = Path(__file__).parent
_templates = [each / "templates" for each in (_package, _package.parent)]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [each for each in _templates if each.is_dir()][:1],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

LOGIN_URL = "admin:login"
LOGIN_REDIRECT_URL = "admin:index"
LOGOUT_REDIRECT_URL = "admin:login"
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{name}Validator"}
    for name in ("MinimumLength", "CommonPassword")
]
UNFOLD = {
    "SITE_TITLE": "mcpplatform",
    "SITE_HEADER": "mcpplatform",
    "SITE_SYMBOL": "verified_user",
    "SITE_URL": None,
    "SITE_FAVICONS": [{"rel": "icon", "href": f"{STATIC_URL}console/icon.svg"}],
    "STYLES": [f"{STATIC_URL}console/console.css"],
    "SCRIPTS": [f"{STATIC_URL}console/buttons.js"],
}
REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["mcpplatform.apps.api.authentication.BearerKey"],
    "DEFAULT_PERMISSION_CLASSES": ["mcpplatform.apps.api.authentication.HasScope"],
    "DEFAULT_RENDERER_CLASSES": ["mcpplatform.apps.api.renderers.ExactJsonRenderer"],
    "DEFAULT_FILTER_BACKENDS": ["django_filters.rest_framework.DjangoFilterBackend"],
    "DEFAULT_PARSER_CLASSES": ["rest_framework.parsers.JSONParser"],
    "DEFAULT_SCHEMA_CLASS": "mcpplatform.apps.api.openapi.Operation",
    "DEFAULT_METADATA_CLASS": None,
    "EXCEPTION_HANDLER": "mcpplatform.apps.api.base.exception_handler",
}
SPECTACULAR_SETTINGS = {
    "TITLE": "mcpplatform",
    "VERSION": MCP_SERVER_INFO["version"],
    "DESCRIPTION": "A key with the scope `api` may GET. One with `operate` may also POST.",
    "SCHEMA_PATH_PREFIX": "/api/v1",
    "SERVERS": [{"url": MCP_PUBLIC_URL}] if MCP_PUBLIC_PATH else [],
    "POSTPROCESSING_HOOKS": [],
    "DISABLE_ERRORS_AND_WARNINGS": True,
}

# None of the toolkit's views is routed: apps/oauth has stricter ones over its validator and models.
OAUTH2_PROVIDER = {
    "ALLOWED_REDIRECT_URI_SCHEMES": ["https"],
    "REFRESH_TOKEN_REUSE_PROTECTION": True,
    **{
        f"COMPLIANT_BCP_RFC9700_{practice}": True
        for practice in (
            *("IMPLICIT_GRANT", "PASSWORD_GRANT", "PKCE_METHOD", "ACCESS_TOKEN_TRANSPORT"),
            *("AUTHZ_RESPONSE_ISS", "TOKEN_STORAGE"),
        )
    },
}
OAUTH2_PROVIDER_APPLICATION_MODEL = "oauth2_provider.Application"
OAUTH2_PROVIDER_ACCESS_TOKEN_MODEL = "oauth2_provider.AccessToken"
OAUTH2_PROVIDER_REFRESH_TOKEN_MODEL = "oauth2_provider.RefreshToken"
OAUTH2_PROVIDER_ID_TOKEN_MODEL = "oauth2_provider.IDToken"
MIGRATION_MODULES = {"oauth2_provider": "mcpplatform.apps.access.tokens.migrations.toolkit"}

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "text": {
            "class": "mcpplatform.serialization.event_tokens.MaskingFormatter",
            "format": "%(asctime)s %(levelname)s %(name)s: %(message)s",
        },
        "json": {"()": "mcpplatform.apps.telemetry.logs.JsonFormatter"},
    },
    "handlers": {
        "stderr": {
            "class": "logging.StreamHandler",
            "formatter": env.choice("MCP_LOG_FORMAT", "text", "json"),
        }
    },
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        "mcpplatform": {"level": env.log_level("MCP_LOG_LEVEL", "INFO")},
        "django.request": {"level": "ERROR"},  # Not a line for every 404.
    },
}
