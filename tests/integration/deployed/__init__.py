"""Tests that run on one deployment: a catalog, S3 and a Spark. test_deployments.py starts them."""

import pytest

pytest.register_assert_rewrite("tests.integration.deployed.site")
